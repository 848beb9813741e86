// Every field of OpenAI's, Anthropic's and SGLang 1.0's requests is read by its route, is refused
// here, or cannot change a reply. docs/api.md lists those of the third kind.

#include "server/dialects/common/unread_fields.h"

#include <algorithm>
#include <ranges>

#include "base/spelling.h"

namespace shoal::api {
namespace {

constexpr unsigned bit(Endpoint endpoint) { return 1U << static_cast<unsigned>(endpoint); }
constexpr unsigned kGenerate = bit(Endpoint::kGenerate);
constexpr unsigned kCompletions = bit(Endpoint::kCompletions);
constexpr unsigned kChat = bit(Endpoint::kChat);
constexpr unsigned kMessages = bit(Endpoint::kMessages);
constexpr unsigned kResponses = bit(Endpoint::kResponses);
constexpr unsigned kOpenAi = kCompletions | kChat;
constexpr unsigned kAgents = kMessages | kResponses;
constexpr unsigned kFlat = kOpenAi | kAgents;  // Their sampling fields are at the top level.
constexpr unsigned kAll = kGenerate | kFlat;

// Stands for `harmless` where even false, 0 or {} asks for something.
constexpr std::string_view kOnlyNull = "null";
constexpr std::string_view kOnlyTrue = "true";  // For a switch that is on by default.

struct Refusal {
  unsigned endpoints;
  std::string_view paths;  // With spaces between them, and dots between their keys.
  std::string_view problem;
  // As JSON, a value that asks for nothing, like false, 0 and empty ones.
  std::string_view harmless;
};

constexpr std::string_view kNotBuilt = "is not supported; leave it out";
constexpr std::string_view kSampling =
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty "
    "logit_bias stop stop_token_ids stop_regex ignore_eos no_stop_trim skip_special_tokens "
    "stream_interval";

constexpr Refusal kRefusals[] = {
    // Features that are not built.
    {kAll,
     "lora_id input_embeds positional_embed_overrides custom_logit_processor "
     "session_params suffix task decision_layout multi_item_delimiter_indices "
     "token_indices_to_pool token_ids_logprob_rows background beam_width moderation",
     kNotBuilt},
    {kAll, "image_data video_data audio_data audio encoder_handoff doc_split_options",
     "is not supported; only text is served"},
    {kFlat, "modalities", "is not supported; only text is served", R"(["text"])"},
    {kAll,
     "return_hidden_states return_indexer_topk return_entropy return_bytes "
     "return_sampling_mask return_flat_raw_sampling_mask return_flat_raw_top_logprobs "
     "return_flat_raw_output_top_logprobs stream_options.include_internal_content",
     kNotBuilt},
    {kAll, "watermark", kNotBuilt, R"({"enabled":false})"},
    {kAll, "bidir_prefix_len", kNotBuilt, "-1"},
    {kFlat, "web_search_options", kNotBuilt, kOnlyNull},
    {kFlat, "verbosity", "is not supported; ask for it in a message", R"("medium")"},
    {kFlat, "function_call", "is not supported; use tools and tool_choice", R"("none")"},
    {kAll, "max_thinking_tokens thinking_budget thinking_token_budget",
     "is not supported; only the whole output can be limited"},
    {kChat | kResponses, "thinking.budget_tokens reasoning.max_tokens",
     "is not supported; only the whole output can be limited"},
    {kChat, "reasoning.exclude", "is not supported; pass over reasoning_content"},
    {kCompletions | kAgents, "return_meta_info",
     "is not supported here; use /generate or /v1/chat/completions"},
    {kAgents,
     "logprobs top_logprobs return_logprob return_token_ids return_prompt_token_ids input_ids "
     "return_routed_experts functions continue_final_message",
     "is not supported here; use /v1/chat/completions"},
    {kAgents, "n", "is not supported here; use /v1/chat/completions", "1"},
    {kMessages, "container compaction resumption", kNotBuilt},
    {kMessages, "thread", "is not supported; send the whole conversation"},
    {kResponses, "conversation", "is not supported; use previous_response_id"},
    {kResponses, "prompt", "is not supported; send instructions and input"},
    {kFlat, "return_cached_tokens_details return_spec_tokens_details",
     "is not supported; /generate gives meta_info"},
    {kOpenAi, "return_input_ids_in_sglext return_output_ids_in_sglext",
     "is not supported; use return_token_ids"},

    // Fields of another endpoint.
    {kGenerate, kSampling, "has no effect here; put it in sampling_params", kOnlyNull},
    {kGenerate, "n", "has no effect here; put it in sampling_params", "1"},
    {kGenerate, "max_tokens max_completion_tokens max_new_tokens",
     "has no effect here; use sampling_params.max_new_tokens", kOnlyNull},
    {kGenerate, "min_tokens min_new_tokens",
     "has no effect here; use sampling_params.min_new_tokens"},
    {kGenerate, "seed sampling_seed", "has no effect here; use sampling_params.sampling_seed",
     kOnlyNull},
    {kGenerate, "logprobs top_logprobs", "has no effect here; use return_logprob"},
    {kGenerate | kCompletions, "messages tools reasoning_effort chat_template_kwargs",
     "has no effect here; use /v1/chat/completions"},
    {kFlat, "sampling_params", "has no effect here; put its fields at the top level"},
    {kOpenAi, "max_new_tokens", "has no effect here; use max_tokens", kOnlyNull},
    {kFlat, "min_new_tokens", "has no effect here; use min_tokens"},
    {kFlat, "sampling_seed", "has no effect here; use seed", kOnlyNull},
    {kOpenAi, "return_logprob top_logprobs_num", "has no effect here; use logprobs"},
    {kFlat, "token_ids_logprob", "has no effect here; use /generate"},
    {kCompletions, "max_completion_tokens", "has no effect here; use max_tokens"},
    {kCompletions, "top_logprobs", "has no effect here; give the number as logprobs"},
    {kCompletions, "input_ids", "has no effect here; send ids as the prompt"},
    {kMessages, "max_completion_tokens max_output_tokens max_new_tokens",
     "has no effect here; use max_tokens"},
    {kMessages, "stop", "has no effect here; use stop_sequences"},
    {kMessages, "parallel_tool_calls",
     "has no effect here; use tool_choice.disable_parallel_tool_use", kOnlyTrue},
    {kResponses, "max_tokens max_completion_tokens max_new_tokens",
     "has no effect here; use max_output_tokens"},
    {kResponses, "messages", "has no effect here; use input"},
    {kResponses, "system", "has no effect here; use instructions"},
    {kMessages, "instructions", "has no effect here; use system"},
    {kAll & ~kResponses, "previous_response_id", "has no effect here; use /v1/responses"},
    {kAll & ~kCompletions, "echo", "has no effect here; use /v1/completions"},
    {kAll & ~kCompletions, "best_of", "is not supported; use n, and choose among the results", "1"},

    // vLLM's fields.
    {kAll, "guided_json guided_regex guided_choice guided_grammar structured_outputs",
     "is not supported; use json_schema, regex or ebnf"},
    {kAll, "bad_words allowed_token_ids", "is not supported; use logit_bias"},
    {kAll, "include_stop_str_in_output", "is not supported; use no_stop_trim"},
    {kAll, "use_beam_search truncate_prompt_tokens prompt_logprobs prompt_embeds logits_processors",
     kNotBuilt},
    {kChat | kAgents, "chat_template", "is not supported; start the server with --chat-template"},
    {kChat, "include_reasoning", "is not supported; pass over reasoning_content", kOnlyTrue},

    // Other APIs' names for what is served.
    {kAll, "extra_body", "is an argument of OpenAI's client; put its fields at the top level"},
    {kAll, "topP topp top-p", "is not a field; did you mean top_p?"},
    {kAll, "topK topk top-k", "is not a field; did you mean top_k?"},
    {kAll, "minP minp min-p", "is not a field; did you mean min_p?"},
    {kAll, "repeat_penalty", "is not a field; did you mean repetition_penalty?", "1"},
    {kAll, "typical_p", kNotBuilt, "1"},
    {kAll, "do_sample", "is not a field; use a temperature of 0", kOnlyTrue},
    {kAll & ~kMessages, "stop_sequences", "is not a field; did you mean stop?"},
    {kAll, "grammar", "is not a field; did you mean ebnf?"},
    {kFlat, "random_seed", "is not a field; did you mean seed?", kOnlyNull},
    {kOpenAi, "max_output_tokens num_predict n_predict", "is not a field; use max_tokens", "-1"},
    {kOpenAi, "format", "is not a field; use response_format"},
    {kChat, "system instructions", "is not a field; send a message with the role system"}};

// Those long enough that a near miss is no other word.
constexpr std::string_view kOftenMisspelt =
    "temperature frequency_penalty presence_penalty repetition_penalty logit_bias max_tokens "
    "min_tokens max_completion_tokens stop_token_ids stop_regex ignore_eos no_stop_trim "
    "skip_special_tokens stream stream_options response_format json_schema structural_tag tools "
    "tool_choice parallel_tool_calls logprobs top_logprobs reasoning_effort chat_template_kwargs "
    "continue_final_message add_generation_prompt separate_reasoning stream_reasoning "
    "sampling_params return_logprob top_logprobs_num logprob_start_len cache_salt "
    "stop_sequences max_output_tokens previous_response_id instructions output_config";

auto words(std::string_view text, char separator) {
  return std::views::split(text, separator) | std::views::transform([](auto word) {
           return std::string_view(word.begin(), word.end());
         });
}

// Null if there is none.
const Json* find_path(const Json& body, std::string_view path) {
  const Json* value = &body;
  for (const std::string_view key : words(path, '.')) {
    const auto found = value->find(key);
    if (found == value->end()) return nullptr;
    value = &*found;
  }
  return value;
}

bool asks_for_something(const Field& field, std::string_view harmless) {
  if (harmless == kOnlyNull) return static_cast<bool>(field);
  if (harmless == kOnlyTrue) return field && field.json() != true;
  return field.is_set() && (harmless.empty() || field.json() != Json::parse(harmless));
}

}  // namespace

void refuse_unread_fields(const Field& body, Endpoint endpoint) {
  for (const Refusal& refusal : kRefusals) {
    if ((refusal.endpoints & bit(endpoint)) == 0) continue;
    for (const std::string_view path : words(refusal.paths, ' ')) {
      const Json* value = find_path(body.json(), path);
      if (value != nullptr && asks_for_something(Field(*value), refusal.harmless)) {
        throw invalid_field(std::string(path), std::string(refusal.problem));
      }
    }
  }
  for (const char* holder : {"text", "output_config"}) {
    if ((bit(endpoint) & kAgents) == 0) break;
    for (const std::string& key : body[holder].keys()) {
      if (key == "format" || closest_name(key, std::array{"format"}, 2).empty()) continue;
      throw body[holder][key].error("is not a field; did you mean format?");
    }
  }
  // Any other name passes, since clients send fields that are meant for gateways.
  for (const auto& [key, value] : body.json().items()) {
    const std::string_view meant =
        closest_name(key, words(kOftenMisspelt, ' '), key.size() < 8 ? 1 : 2);
    if (!meant.empty() && meant != key && !value.is_null()) {
      throw invalid_field(key, fmt::format("is not a field; did you mean {}?", meant));
    }
  }
}

}  // namespace shoal::api
