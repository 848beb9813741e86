#pragma once

// How each family of models marks its reasoning and its tool calls.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
inline constexpr std::string_view kDsmlOpen = "<｜DSML｜";

// Kimi-K3 writes every tag with these tokens: open or close, a name and any attributes, and sep.
inline constexpr std::string_view kXtmlOpen = "<|open|>";
inline constexpr std::string_view kXtmlClose = "<|close|>";
inline constexpr std::string_view kXtmlSep = "<|sep|>";

// A reply is written as
//   think_begin REASONING think_end content_begin CONTENT content_end CALLS end
// of which the prompt may hold the first parts.
struct ReplyTags {
  std::string_view think_begin;
  std::string_view think_end;
  std::string_view content_begin;  // It and the next two are all empty, or none is.
  std::string_view content_end;
  std::string_view end;

  bool wrap_content() const { return !content_begin.empty(); }
  std::string markup() const;  // All of them, joined.
};

inline constexpr ReplyTags kThinkTags{kThinkOpen, kThinkClose};
inline constexpr ReplyTags kXtmlTags{"<|open|>think<|sep|>", "<|close|>think<|sep|>",
                                     "<|open|>response<|sep|>", "<|close|>response<|sep|>",
                                     "<|close|>message<|sep|>"};

enum class ReasoningStart {
  kNever,   // The reply has no reasoning.
  kTagged,  // It has some if it begins with <think>.
  kInside,  // It begins with reasoning, tagged or not.
};

struct ReasoningFormat {
  std::string_view name;
  ReasoningStart start;           // Where the prompt does not tell.
  bool switchable;                // The template's variable `thinking` overrides that.
  std::string_view also_end;      // Besides </think>. It stays in the answer.
  bool stays_in_content = false;  // With the <think> that the prompt wrote for it.
  const ReplyTags* tags = &kThinkTags;
};

// An argument that has a tag of its own is written as
//   begin before_key KEY after_key TYPE value_begin padding VALUE padding end
// A string is written as it is, with no quotes or escapes, and any other value as JSON.
struct ArgumentTags {
  std::string_view begin;
  std::string_view before_key;
  std::string_view after_key;
  std::string_view value_begin;
  std::string_view padding;
  std::string_view end;
  // What TYPE is. Without them, only the tool's schema tells 7 from "7".
  std::string_view string_type;
  std::string_view json_type;
  // A token that is in every tag of the format, and never in prose.
  std::string_view reserved_token;
  bool end_is_common = false;     // A value may well hold it, as XML does.
  bool python_words = false;      // The template writes True, False and None.
  bool names_json_types = false;  // In place of json_type, TYPE is as in ` type="number"`.
};

// A block of calls is written as
//   block_begin padding CALL (between_calls CALL)* padding block_end
// and a CALL as
//   call_begin before_name NAME [before_number N] after_name ARGUMENTS after_arguments call_end
struct ToolFormat {
  enum class Syntax {
    kDelimited,  // The name stands between markers, and the arguments are JSON.
    kNumbered,   // The same, but NAME:N is the call's id, and the template shows only that.
    kEnveloped,  // One JSON object holds the name and the arguments.
    kTagged,     // Each argument has a tag.
    kXtml,       // The same, in tags that are made of Kimi-K3's tokens.
  };

  std::string_view name;
  Syntax syntax;
  std::string_view block_begin;
  std::string_view block_end;
  std::string_view padding;
  std::string_view between_calls;
  std::string_view call_begin;
  std::string_view before_name;
  std::string_view before_number;  // Empty if calls are not numbered.
  std::string_view after_name;
  std::string_view after_arguments;
  std::string_view call_end;
  const ArgumentTags* tags = nullptr;  // For kTagged and kXtml.
  const ReplyTags* reply_tags = &kThinkTags;

  std::string opening() const;  // Up to the first call's before_name.
  std::string markup() const;   // Every fixed string, joined.
};

// These take SGLang's names in any case, and give null for another.
const ReasoningFormat* find_reasoning_format(std::string_view name);
const ToolFormat* find_tool_format(std::string_view name);
// Either may be null.
const ReplyTags& reply_tags_of(const ReasoningFormat* reasoning, const ToolFormat* calls);
std::vector<std::string_view> reasoning_format_names();
std::vector<std::string_view> tool_format_names();

}  // namespace shoal
