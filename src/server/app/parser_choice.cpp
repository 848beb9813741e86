#include "server/app/parser_choice.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/output/reasoning.h"

namespace shoal {
namespace {

struct KnownFormat {
  std::string_view tools;
  std::string_view reasoning;
  std::array<std::string_view, 2> signs;  // A prompt with calls holds both.
  std::array<std::string_view, 3> families;
};

// The first that fits counts.
constexpr std::array<KnownFormat, 12> kKnownFormats{{
    {"deepseekv41", "deepseek-v41", {"<｜DSML｜ calls>"}, {"deepseek_v41"}},
    {"deepseekv4", "deepseek-v4", {"<｜DSML｜tool_calls>"}, {"deepseek_v4"}},
    {"deepseekv32", "deepseek-v3", {"<｜DSML｜function_calls>"}, {"deepseek_v32"}},
    {"deepseekv3", "deepseek-v3", {"<｜tool▁call▁begin｜>function<｜tool▁sep｜>"}, {"deepseek_v3"}},
    {"deepseekv31", "deepseek-v3", {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"}},
    {"kimi_k2",
     "kimi_k2",
     {"<|tool_call_begin|>", "<|tool_call_argument_begin|>"},
     {"kimi_k2", "kimi_k25"}},
    {"kimi_k3", "kimi_k3", {"<|open|>call tool="}, {"kimi_k3"}},
    {"minimax-m2", "minimax", {"<minimax:tool_call>", "<invoke name="}, {"minimax_m2"}},
    {"glm47", "glm45", {"<tool_call>", "</arg_key><arg_value>"}, {"glm_moe_dsa", "glm5_next"}},
    {"glm45", "glm45", {"<tool_call>", "<arg_key>"}},
    {"qwen3_coder", "qwen3", {"<tool_call>", "<parameter="}, {"qwen3_5", "qwen3_5_moe"}},
    {"qwen25", "qwen3", {"<tool_call>", "\"arguments\""}, {"qwen2", "qwen3", "qwen3_moe"}},
}};

constexpr std::string_view kSampleTool = "sample_tool";

// Empty if the template rejects it.
std::string sample_prompt(const ChatTemplate& chat_template, const ChatInput& input) {
  try {
    return std::string(chat_template.render(input).text.str());
  } catch (const Error&) {
    return {};
  }
}

ChatInput sample_greeting() {
  ChatInput input;
  input.messages.push_back({{"role", "user"}, {"content", "Hello"}});
  return input;
}

ChatInput sample_offer() {
  ChatInput input = sample_greeting();
  input.tools = nlohmann::ordered_json::parse(R"([{"type": "function", "function": {
      "name": "sample_tool", "description": "A tool.", "parameters": {"type": "object",
      "properties": {"city": {"type": "string", "description": "A city."}}}}}])");
  return input;
}

// Templates differ in the spelling of a call that they take, so it tries each.
std::string sample_calls(const ChatTemplate& chat_template) {
  using Json = nlohmann::ordered_json;
  const Json object{{"city", "Oslo"}};
  std::string prompts;
  for (const Json& arguments : {object, Json(object.dump())}) {
    for (const Json& content : {Json(""), Json()}) {
      const Json call{{"id", "123456789"},
                      {"type", "function"},
                      {"function", {{"name", kSampleTool}, {"arguments", arguments}}}};
      ChatInput input = sample_offer();
      input.messages.push_back(
          {{"role", "assistant"}, {"content", content}, {"tool_calls", Json::array({call})}});
      input.messages.push_back(
          {{"role", "tool"}, {"tool_call_id", call["id"]}, {"content", "Rain"}});
      prompts += sample_prompt(chat_template, input);
    }
  }
  return prompts;
}

bool always_opens_reasoning(const ChatTemplate& chat_template) {
  ChatInput input = sample_greeting();
  input.variables = {{"thinking", false}, {"enable_thinking", false}};
  return reasoning_start_after(sample_prompt(chat_template, input)) == ReasoningStart::kInside;
}

}  // namespace

ParserChoice choose_parsers(const ChatTemplate& chat_template, std::string_view model_type) {
  const std::string offer = sample_prompt(chat_template, sample_offer());
  const std::string prompts = offer + sample_calls(chat_template);
  const auto is_shown = [&](std::string_view text) {
    return prompts.find(text) != std::string::npos;
  };
  const KnownFormat* known = std::ranges::find_if(kKnownFormats, [&](const KnownFormat& row) {
    return std::ranges::all_of(row.signs, is_shown);
  });

  const bool offers_tools = offer.find(kSampleTool) != std::string::npos;
  ParserChoice choice;
  choice.omits_tools = known != kKnownFormats.end() && !offers_tools;
  if (known == kKnownFormats.end()) {
    choice.calls_are_unknown = offers_tools;
    known = std::ranges::find_if(kKnownFormats, [&](const KnownFormat& row) {
      return std::ranges::count(row.families, model_type) > 0;
    });
  }
  std::string_view reasoning = "qwen3";
  if (known != kKnownFormats.end()) {
    choice.tools = find_tool_format(known->tools);
    reasoning = known->reasoning;
  }
  if (always_opens_reasoning(chat_template)) {
    if (reasoning == "qwen3") reasoning = "qwen3-thinking";
    if (reasoning == "deepseek-v3") reasoning = "deepseek-r1";
  }
  const ReasoningFormat* format = find_reasoning_format(reasoning);
  if (chat_template.names_think_tags() || is_shown(format->tags->think_begin))
    choice.reasoning = format;
  return choice;
}

}  // namespace shoal
