#pragma once

#include <set>
#include <variant>

#include "server/service/adapter_list.h"
#include "server/service/service.h"
#include "text/grammar/patterns.h"
#include "text/output/call_parser.h"

namespace shoal::api {

// A value, with the name of the request's field that it came from, for errors.
template <class T>
struct Named {
  T value{};
  std::string field;
};

struct Tool {
  std::string name;
  Json schema;       // Of its arguments. It is checked only where a call must keep to it.
  std::string path;  // Of that in the request.
  bool strict = false;
};

struct ToolUse {
  std::vector<Tool> tools;
  Json declarations;                   // For the chat template. Null if the model sees none.
  const ToolFormat* format = nullptr;  // Null if the reply is not searched for calls.
  bool required = false;
  std::set<std::string> allowed;  // The tools that tool_choice names, if it names any.
  bool parallel = true;
};

// Models differ in which of these switches their reasoning.
inline constexpr std::array kThinkingVariables{"thinking", "enable_thinking"};

struct Conversation {
  ChatInput input;  // In the form that chat templates define, which keeps keys that Shoal ignores.
  std::vector<std::string> message_fields;  // Where each came from, if not from `messages`.
  std::vector<TokenId> tokens;  // If there are any, they are the prompt, and no template is used.
  ToolUse tools;
  bool separate_reasoning = true;  // Otherwise it stays in the content.
  bool stream_reasoning = true;    // Otherwise it comes at once, when it is over.
};

struct Constraint {
  Pattern pattern;
  std::string field;  // Where the request gave it.
  bool forces_a_call = false;
  bool finds_calls_in_reasoning = false;
  std::string free_until;  // If any text may come before a block of calls: how that opens.
  std::shared_ptr<const std::vector<ToolSignature>> tools;
};

// What to make of a prompt.
struct OutputSettings {
  SamplingParams sampling;  // Less its lengths, its seed and the model's own stop tokens.
  Named<std::optional<int64_t>> max_tokens;
  int64_t usual_max_tokens = INT32_MAX;  // Without that, this many, or as many as fit.
  Named<int64_t> min_tokens;
  Named<int64_t> choices{1, {}};
  std::optional<uint64_t> seed;
  bool ignore_eos = false;
  TextOptions text;
  std::string stop_field;
  std::string stop_regex_field;
  int64_t stream_interval = 1;
  std::optional<Constraint> constraint;
};

struct Prompt {
  using Content = std::variant<std::string, std::vector<TokenId>, Conversation>;

  Named<Content> content;
  std::shared_ptr<const OutputSettings> output;  // A batch may share one.
  std::string id;
  std::string cache_salt;
  std::shared_ptr<const ServedAdapter> adapter;  // Or null.
  std::optional<LogprobParams> logprobs;
  Named<int64_t> scores_from{-1, {}};   // The position after which the prompt is scored, if any.
  std::optional<int64_t> experts_from;  // See Request.
  bool require_reasoning = false;       // The constraint waits for the reasoning's end.
  bool keep_text = false;               // For the writer.
};

// What any dialect asks for. Each value is in range by itself.
struct GenerationRequest {
  std::vector<Prompt> prompts;
  bool stream = false;
  int64_t priority = 0;
  std::optional<int64_t> group;
  std::vector<std::optional<BootstrapInfo>> bootstrap;  // For each choice, or empty.
  std::string left_out;    // What the reply will do without, for a header.
  std::string request_id;  // The header.
};

}  // namespace shoal::api
