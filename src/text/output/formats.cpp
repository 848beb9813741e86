#include "text/output/formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/ascii.h"

namespace shoal {
namespace {

using enum ReasoningStart;
using Syntax = ToolFormat::Syntax;

constexpr std::string_view kKimiCalls = "<|tool_calls_section_begin|>";
constexpr std::string_view kXtmlCalls = "<|open|>tools<|sep|>";

constexpr std::string_view kToolCall = "<tool_call>";
constexpr std::string_view kToolCallEnd = "</tool_call>";
// Qwen3.5 may call without closing its reasoning. Qwen3's calls, in JSON, do not end it.
constexpr std::string_view kQwenCoderCall = "<tool_call>\n<function=";

constexpr std::array kReasoningFormats{
    ReasoningFormat{"deepseek-r1", kInside, false},
    ReasoningFormat{"deepseek-v3", kTagged, true},
    ReasoningFormat{"deepseek-v4", kTagged, true},
    ReasoningFormat{"deepseek-v41", kTagged, true},
    ReasoningFormat{"glm45", kTagged, true, kToolCall},
    ReasoningFormat{"kimi_k2", kInside, true, kKimiCalls},
    ReasoningFormat{"kimi_k3", kInside, true, kXtmlCalls, false, &kXtmlTags},
    ReasoningFormat{"minimax", kInside, false},
    ReasoningFormat{.name = "minimax-append-think", .start = kTagged, .stays_in_content = true},
    ReasoningFormat{"qwen3", kTagged, true, kQwenCoderCall},
    ReasoningFormat{"qwen3-thinking", kInside, false, kQwenCoderCall},
    // SGLang's other names for those.
    ReasoningFormat{"dots", kTagged, true},
    ReasoningFormat{"gigachat35", kInside, false},
    ReasoningFormat{"interns1", kTagged, true},
    ReasoningFormat{"mimo", kTagged, true},
    ReasoningFormat{"nanbeige", kTagged, true},
    ReasoningFormat{"step3", kInside, false},
    ReasoningFormat{"step3p5", kInside, false},
};

constexpr ArgumentTags dsml_tags(std::string_view begin, std::string_view end) {
  return {.begin = begin,
          .before_key = " name=\"",
          .after_key = "\"",
          .value_begin = ">",
          .end = end,
          .string_type = R"( string="true")",
          .json_type = R"( string="false")",
          .reserved_token = "｜DSML｜"};
}
constexpr ArgumentTags kDsmlTags = dsml_tags("<｜DSML｜parameter", "</｜DSML｜parameter>");
constexpr ArgumentTags kSpacedDsmlTags = dsml_tags("<｜DSML｜ parameter", "</｜DSML｜ parameter>");

constexpr ArgumentTags glm_tags(std::string_view after_key) {
  return {.begin = "<arg_key>",
          .after_key = after_key,
          .value_begin = "<arg_value>",
          .end = "</arg_value>"};
}
constexpr ArgumentTags kGlm45Tags = glm_tags("</arg_key>\n");
constexpr ArgumentTags kGlm47Tags = glm_tags("</arg_key>");

constexpr ArgumentTags kMinimaxTags{.begin = "<parameter name=\"",
                                    .after_key = "\"",
                                    .value_begin = ">",
                                    .end = "</parameter>",
                                    .end_is_common = true};

constexpr ArgumentTags kQwenCoderTags{.begin = "<parameter=",
                                      .value_begin = ">",
                                      .padding = "\n",
                                      .end = "</parameter>",
                                      .end_is_common = true,
                                      .python_words = true};

constexpr ArgumentTags kXtmlArgumentTags{.begin = "<|open|>argument",
                                         .before_key = " key=\"",
                                         .after_key = "\"",
                                         .value_begin = kXtmlSep,
                                         .end = "<|close|>argument<|sep|>",
                                         .string_type = R"( type="string")",
                                         .names_json_types = true};

constexpr ToolFormat dsml(std::string_view name, std::string_view begin, std::string_view end) {
  return {.name = name,
          .syntax = Syntax::kTagged,
          .block_begin = begin,
          .block_end = end,
          .padding = "\n",
          .between_calls = "\n",
          .call_begin = "<｜DSML｜invoke",
          .before_name = " name=\"",
          .after_name = "\">\n",
          .call_end = "</｜DSML｜invoke>",
          .tags = &kDsmlTags};
}

constexpr ToolFormat spaced_dsml(std::string_view name) {
  ToolFormat format = dsml(name, "<｜DSML｜ calls>", "</｜DSML｜ calls>");
  format.call_begin = "<｜DSML｜ invoke";
  format.call_end = "</｜DSML｜ invoke>";
  format.tags = &kSpacedDsmlTags;
  return format;
}

constexpr ToolFormat glm(std::string_view name, std::string_view gap, const ArgumentTags& tags) {
  return {.name = name,
          .syntax = Syntax::kTagged,
          .between_calls = gap,
          .call_begin = kToolCall,
          .after_name = gap,
          .call_end = kToolCallEnd,
          .tags = &tags};
}

// Each call has a block of its own, whose opening the model sometimes leaves out.
constexpr ToolFormat qwen_coder(std::string_view name) {
  return {.name = name,
          .syntax = Syntax::kTagged,
          .block_begin = kToolCall,
          .block_end = kToolCallEnd,
          .padding = "\n",
          .between_calls = "\n</tool_call>\n<tool_call>\n",
          .call_begin = "<function=",
          .after_name = ">\n",
          .call_end = "</function>",
          .tags = &kQwenCoderTags};
}

constexpr ToolFormat qwen(std::string_view name) {
  return {.name = name,
          .syntax = Syntax::kEnveloped,
          .between_calls = "\n",
          .call_begin = kToolCall,
          .before_name = "\n{\"name\": \"",
          .after_name = R"(", "arguments": )",
          .after_arguments = "}\n",
          .call_end = kToolCallEnd};
}

constexpr std::array kToolFormats{
    ToolFormat{.name = "deepseekv3",
               .syntax = Syntax::kDelimited,
               .block_begin = "<｜tool▁calls▁begin｜>",
               .block_end = "<｜tool▁calls▁end｜>",
               .between_calls = "\n",
               .call_begin = "<｜tool▁call▁begin｜>",
               .before_name = "function<｜tool▁sep｜>",
               .after_name = "\n```json\n",
               .after_arguments = "\n```",
               .call_end = "<｜tool▁call▁end｜>"},
    ToolFormat{.name = "deepseekv31",
               .syntax = Syntax::kDelimited,
               .block_begin = "<｜tool▁calls▁begin｜>",
               .block_end = "<｜tool▁calls▁end｜>",
               .call_begin = "<｜tool▁call▁begin｜>",
               .after_name = "<｜tool▁sep｜>",
               .call_end = "<｜tool▁call▁end｜>"},
    dsml("deepseekv32", "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    dsml("deepseekv4", "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
    spaced_dsml("deepseekv41"),
    glm("glm45", "\n", kGlm45Tags),
    glm("glm47", "", kGlm47Tags),
    qwen("hermes"),
    ToolFormat{.name = "kimi_k2",
               .syntax = Syntax::kNumbered,
               .block_begin = kKimiCalls,
               .block_end = "<|tool_calls_section_end|>",
               .call_begin = "<|tool_call_begin|>",
               .before_name = "functions.",
               .before_number = ":",
               .after_name = "<|tool_call_argument_begin|>",
               .call_end = "<|tool_call_end|>"},
    ToolFormat{.name = "kimi_k3",
               .syntax = Syntax::kXtml,
               .block_begin = kXtmlCalls,
               .block_end = "<|close|>tools<|sep|>",
               .call_begin = "<|open|>call",
               .before_name = " tool=\"",
               .before_number = "\" index=\"",
               .after_name = "\"<|sep|>",
               .call_end = "<|close|>call<|sep|>",
               .tags = &kXtmlArgumentTags,
               .reply_tags = &kXtmlTags},
    ToolFormat{.name = "minimax-m2",
               .syntax = Syntax::kTagged,
               .block_begin = "<minimax:tool_call>",
               .block_end = "</minimax:tool_call>",
               .padding = "\n",
               .between_calls = "\n",
               .call_begin = "<invoke name=\"",
               .after_name = "\">\n",
               .call_end = "</invoke>",
               .tags = &kMinimaxTags},
    qwen("qwen25"),
    qwen_coder("qwen3_coder"),
    // SGLang's other names for those.
    glm("flint", "", kGlm47Tags),
    glm("glm", "\n", kGlm45Tags),
    qwen_coder("nanbeige"),
    qwen("qwen"),
    qwen_coder("step3p5"),
    qwen_coder("step5"),
};

template <class Format, size_t Count>
const Format* find_in(const std::array<Format, Count>& formats, std::string_view name) {
  const Format* found = std::ranges::find(formats, lower_case(name), &Format::name);
  return found == formats.end() ? nullptr : found;
}

template <class Format, size_t Count>
std::vector<std::string_view> names_in(const std::array<Format, Count>& formats) {
  std::vector<std::string_view> names(Count);
  std::ranges::transform(formats, names.begin(), &Format::name);
  return names;
}

}  // namespace

std::string ReplyTags::markup() const {
  return fmt::format("{}{}{}{}{}", think_begin, think_end, content_begin, content_end, end);
}

std::string ToolFormat::opening() const {
  return fmt::format("{}{}{}", block_begin, padding, call_begin);
}

std::string ToolFormat::markup() const {
  const std::string argument =
      tags == nullptr
          ? ""
          : fmt::format("{}{}{}{}", tags->begin, tags->after_key, tags->value_begin, tags->end);
  return fmt::format("{}{}{}{}{}{}{}", opening(), before_name, after_name, argument,
                     after_arguments, call_end, block_end);
}

const ReasoningFormat* find_reasoning_format(std::string_view name) {
  return find_in(kReasoningFormats, name);
}

const ToolFormat* find_tool_format(std::string_view name) { return find_in(kToolFormats, name); }

const ReplyTags& reply_tags_of(const ReasoningFormat* reasoning, const ToolFormat* calls) {
  if (reasoning != nullptr) return *reasoning->tags;
  return calls != nullptr ? *calls->reply_tags : kThinkTags;
}

std::vector<std::string_view> reasoning_format_names() { return names_in(kReasoningFormats); }

std::vector<std::string_view> tool_format_names() { return names_in(kToolFormats); }

}  // namespace shoal
