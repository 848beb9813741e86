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
  bool end_is_common = false;  // A value may well hold it, as XML does.
  bool python_words = false;   // The template writes True, False and None.
};

// A block of calls is written as
//   block_begin padding CALL (between_calls CALL)* padding block_end
// and a CALL as
//   call_begin before_name NAME after_name ARGUMENTS after_arguments call_end
struct ToolFormat {
  enum class Syntax {
    kDelimited,  // The name stands between markers, and the arguments are JSON.
    kNumbered,   // The same, but NAME:N is the call's id, and the template shows only that.
    kEnveloped,  // One JSON object holds the name and the arguments.
    kTagged,     // Each argument has a tag.
  };

  std::string_view name;
  Syntax syntax;
  std::string_view block_begin;
  std::string_view block_end;
  std::string_view padding;
  std::string_view between_calls;
  std::string_view call_begin;
  std::string_view before_name;
  std::string_view after_name;
  std::string_view after_arguments;
  std::string_view call_end;
  const ArgumentTags* tags = nullptr;  // For kTagged.

  std::string opening() const;  // Up to the first call's before_name.
  std::string markup() const;   // Every fixed string, joined.
};

// These take SGLang's names in any case, and give null for another.
const ReasoningFormat* find_reasoning_format(std::string_view name);
const ToolFormat* find_tool_format(std::string_view name);
std::vector<std::string_view> reasoning_format_names();
std::vector<std::string_view> tool_format_names();

}  // namespace shoal
