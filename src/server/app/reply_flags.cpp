#include "server/app/reply_flags.h"

#include "base/error.h"
#include "flags/numbers.h"
#include "net/http/json_body.h"
#include "server/app/sglang_flags.h"
#include "server/generation/generation_request.h"
#include "text/grammar/json_whitespace.h"

namespace shoal {
namespace {

constexpr int64_t kMostJsonBlanks = 1000;
constexpr std::string_view kOtherFamily = "that family's format is not built";

constexpr std::array<std::string_view, 7> kEfforts{"minimal", "low", "medium", "high",
                                                   "xhigh",   "max", "ultra"};

std::vector<std::string_view> parser_choices(std::vector<std::string_view> formats) {
  formats.insert(formats.begin(), {"auto", "none"});
  return formats;
}

http::Json read_effort(const std::string& text) {
  if (std::ranges::count(kEfforts, text) > 0) return text;
  return parse_integer("SGLANG_DSV41_REASONING_EFFORT, if it names no level,", text, 1, 100);
}

http::Json read_template_defaults(const std::string& text) {
  constexpr std::string_view kFlag = "--default-chat-template-kwargs";
  http::Json defaults;
  try {
    defaults = http::parse_body(text);
  } catch (const Error&) {
    throw invalid(fmt::format("{} {} is not a JSON object", kFlag, text),
                  R"(give one such as '{"enable_thinking": false}', in single quotes)");
  }
  if (defaults.contains("chat_template")) {
    throw invalid(fmt::format("{} cannot set chat_template", kFlag), "use --chat-template");
  }
  for (const char* name :
       {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (defaults.contains(name)) {
      throw invalid(fmt::format("{} cannot set {}", kFlag, name), "send it with each request");
    }
  }
  for (const char* name : api::kThinkingVariables) {
    const http::Json thinking = defaults.value(name, http::Json());
    if (!thinking.is_boolean()) continue;
    for (const char* other : api::kThinkingVariables) defaults.emplace(other, http::Json(thinking));
  }
  return defaults;
}

}  // namespace

void declare_reply_flags(FlagTable& flags, api::ReplyOptions& replies) {
  struct Asked {
    std::string tools = "auto";
    std::string reasoning = "auto";
    std::optional<std::string> template_defaults;
    bool thinking = false;
    std::string effort;
    std::optional<std::string> v41_effort;
    std::optional<std::string> whitespace;
    std::optional<int64_t> blanks;
  };
  auto& asked = flags.keep<Asked>();
  flags.section("Chat and structured output", Sharing::kNodes);
  flags
      .choice("tool-call-parser=NAME", asked.tools, parser_choices(tool_format_names()),
              "the format in which the model writes tool calls; auto goes by the chat template")
      .refusing(kOtherToolParsers, kOtherFamily);
  flags
      .choice("reasoning-parser=NAME", asked.reasoning, parser_choices(reasoning_format_names()),
              "the format in which the model marks its reasoning; auto goes by the chat template")
      .refusing(kOtherReasoningParsers, kOtherFamily);
  flags
      .text("default-chat-template-kwargs=JSON", asked.template_defaults,
            "the chat template's variables, for requests that do not set them")
      .shared(Sharing::kNone);
  flags
      .sets("SGLANG_DEFAULT_THINKING", asked.thinking,
            "1 makes DeepSeek-V3.2, V4 and V4.1 think unless they are told not to")
      .shared(Sharing::kNone);
  flags
      .choice("SGLANG_DSV4_REASONING_EFFORT=LEVEL", asked.effort,
              {kEfforts.begin(), kEfforts.end()},
              "DeepSeek-V4's reasoning effort, unless it is told another")
      .by_default("high")
      .shared(Sharing::kNone);
  flags
      .text("SGLANG_DSV41_REASONING_EFFORT=LEVEL", asked.v41_effort,
            "the same for DeepSeek-V4.1, which also takes a number from 1 to 100")
      .by_default("high")
      .shared(Sharing::kNone);
  flags
      .sets(
          "allow-special-tokens", replies.special_tokens_in_messages,
          "read special tokens in users' and tools' messages, where they are otherwise plain text")
      .shared(Sharing::kNone);
  flags.sets("constrained-json-disable-any-whitespace", replies.compact_json,
             "write JSON for a schema on one line");
  flags
      .integer("constrained-json-max-whitespace-cnt=N", asked.blanks, 0, kMostJsonBlanks,
               "the most white space characters in a row that JSON for a schema may have")
      .by_default("32");
  flags.text("constrained-json-whitespace-pattern=REGEX", asked.whitespace,
             "the white space that JSON for a schema may have between its tokens");
  flags.then([&] {
    replies.auto_tool_format = asked.tools == "auto";
    replies.auto_reasoning_format = asked.reasoning == "auto";
    replies.tool_format = find_tool_format(asked.tools);
    replies.reasoning_format = find_reasoning_format(asked.reasoning);
    if (asked.template_defaults) {
      replies.template_defaults = read_template_defaults(*asked.template_defaults);
    }
    if (asked.thinking) replies.encoder_defaults["thinking"] = true;
    if (!asked.effort.empty()) replies.encoder_defaults["reasoning_effort"] = asked.effort;
    if (asked.v41_effort)
      replies.encoder_defaults["reasoning_effort"] = read_effort(*asked.v41_effort);
  });
  flags.then([&] {
    if (asked.blanks && asked.whitespace) {
      throw invalid(
          "--constrained-json-max-whitespace-cnt cannot be used with "
          "--constrained-json-whitespace-pattern",
          "give one of them");
    }
    replies.json_whitespace = asked.whitespace;
    if (asked.blanks && !replies.compact_json)
      replies.json_whitespace = blanks_pattern(*asked.blanks);
    json_blanks(replies.compact_json, replies.json_whitespace);  // Refuses before weights are read.
  });
}

}  // namespace shoal
