#include "server/dialects/common/request_fields.h"

#include <charconv>

#include "server/dialects/common/adapter_fields.h"
#include "server/dialects/common/bootstrap_fields.h"
#include "server/dialects/common/constraint_fields.h"
#include "server/dialects/common/unread_fields.h"

namespace shoal::api {
namespace {

constexpr int64_t kMaxStops = 256;
constexpr int64_t kMaxLabelBytes = 1024;
constexpr double kGreedyBelow = 1e-6;
constexpr double kLargestTemperature = 1e6;
constexpr double kLargestBias = 1e30;

float above_zero(const Field& field, double most, float fallback) {
  const double value = field.number(0, most, fallback);
  if (value == 0) throw field.must_be(fmt::format("above 0 and at most {}", most));
  return static_cast<float>(std::max(value, kGreedyBelow));
}

std::map<TokenId, float> read_biases(const Service& service, const Field& field) {
  const std::vector<std::string> keys = field.keys();
  if (std::ssize(keys) > RequestLimits::kLogitBiases) {
    throw field.error(fmt::format("has {} entries, and the limit is {}", keys.size(),
                                  RequestLimits::kLogitBiases));
  }
  std::map<TokenId, float> biases;
  for (const std::string& key : keys) {
    TokenId token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 ||
        token >= service.options.vocab) {
      throw field.error(
          fmt::format("has the key \"{:.40}\", but keys must be token ids from 0 to {}", key,
                      service.options.vocab - 1));
    }
    biases[token] = static_cast<float>(field[key].number(-kLargestBias, kLargestBias));
  }
  return biases;
}

SamplingParams read_sampling(const Service& service, const Field& params, SamplingParams sampling) {
  const auto read = [&](const char* key, double least, double most, float& value) {
    value = static_cast<float>(params[key].number(least, most, value));
  };
  read("temperature", 0, kLargestTemperature, sampling.temperature);
  if (sampling.temperature < kGreedyBelow) sampling.temperature = 0;
  read("min_p", 0, 1, sampling.min_p);
  read("frequency_penalty", -2, 2, sampling.frequency_penalty);
  read("presence_penalty", -2, 2, sampling.presence_penalty);
  sampling.top_p = above_zero(params["top_p"], 1, sampling.top_p);
  sampling.repetition_penalty =
      above_zero(params["repetition_penalty"], 2, sampling.repetition_penalty);
  if (const Field top_k = params["top_k"]) {
    const int64_t value = top_k.integer(-1, INT32_MAX);
    if (value == 0) throw top_k.must_be("-1, for all tokens, or at least 1");
    sampling.top_k = value < 0 || value >= service.options.vocab ? 0 : static_cast<int32_t>(value);
  }
  sampling.logit_bias = read_biases(service, params["logit_bias"]);

  const std::vector<TokenId>& eos = service.options.eos_tokens;
  sampling.stop_tokens = read_token_ids(service, params["stop_token_ids"],
                                        RequestLimits::kStopTokens - std::ssize(eos));
  return sampling;
}

std::vector<std::string> read_stops(const Service& service, const Field& field) {
  std::vector<std::string> stops;
  for (const Field& item : field.one_or_more(kMaxStops)) {
    if (item.text().empty()) continue;
    service.tokenizer_for(field.name());
    stops.push_back(item.text());
  }
  return stops;
}

std::optional<uint64_t> read_seed(const Field& field) {
  if (!field) return std::nullopt;
  if (field.json().is_number_integer()) return field.json().get<uint64_t>();
  return static_cast<uint64_t>(field.integer(-(int64_t{1} << 53), int64_t{1} << 53));
}

// As the scheduler takes it: higher is sooner.
int64_t read_priority(const PriorityRules& rules, const Field& field) {
  if (!rules.enabled) {
    if (!field || !rules.refuse_if_disabled) return 0;
    throw field.error("needs a server with --enable-priority-scheduling; leave it out");
  }
  if (!field && !rules.fallback) return INT64_MIN;
  const int64_t value = field.integer(INT64_MIN, INT64_MAX, rules.fallback);
  return rules.low_first ? ~value : value;  // Unlike negation, it cannot overflow.
}

std::optional<int64_t> read_group(const Service& service, const Field& body) {
  const Field rank = body[body["routed_dp_rank"] ? "routed_dp_rank" : "data_parallel_rank"];
  return rank ? std::optional(rank.integer(0, service.options.groups - 1)) : std::nullopt;
}

std::vector<http::LiveIds::Id> ids_of(const Field& body) {
  if (!body["rid"].is_set()) return {};
  // A router retries with a new room, and may do so before its first try is seen to be abandoned.
  const std::vector<Field> rooms = body["bootstrap_room"].one_or_more(kMaxSequences);
  const int64_t room = !rooms.empty() && rooms[0] ? rooms[0].integer(0, INT64_MAX) : -1;
  std::vector<http::LiveIds::Id> ids;
  for (const Field& id : body["rid"].one_or_more(kMaxSequences)) {
    if (id) ids.emplace_back(id.name(), read_label(id, ""), room);
  }
  return ids;
}

// A batch may have a list of either field.
void read_routed_experts(const Service& service, const Field& body, std::vector<Prompt>& prompts) {
  if (!body["return_routed_experts"].is_set()) return;
  if (service.options.experts_per_token == 0) {
    throw body["return_routed_experts"].error("needs a server with --enable-return-routed-experts");
  }
  for (int64_t i = 0; i < std::ssize(prompts); ++i) {
    if (of_prompt(body["return_routed_experts"], i, prompts).flag(false))
      prompts[i].experts_from =
          of_prompt(body["routed_experts_start_len"], i, prompts).integer(0, INT32_MAX, 0);
  }
}

}  // namespace

ParsedRequest begin_request(const Service& service, const Field& body, Endpoint endpoint) {
  refuse_unread_fields(body, endpoint);
  if (service.request_log && body["no_logs"].is_set()) {
    throw body["no_logs"].error("cannot be kept to, as the server has --log-requests");
  }
  ParsedRequest parsed;
  parsed.ids = ids_of(body);
  parsed.generation.stream = body["stream"].flag(false);
  parsed.generation.priority = read_priority(service.options.priorities, body["priority"]);
  parsed.generation.group = read_group(service, body);
  return parsed;
}

Field of_prompt(const Field& field, int64_t prompt, const std::vector<Prompt>& prompts) {
  if (!field.is_list()) return field;
  if (field.length(kMaxSequences) == std::ssize(prompts)) return field.item(prompt);
  throw field.must_be(fmt::format("one value, or a list of {}", prompts.size()));
}

void end_request(const Service& service, const Field& body, GenerationRequest& request) {
  int64_t choices = 0;
  for (const Prompt& prompt : request.prompts) {
    choices += prompt.output->choices.value;
    if (choices <= kMaxSequences) continue;
    throw invalid_field(
        prompt.output->choices.field,
        fmt::format("times the number of prompts is over the limit of {}", kMaxSequences));
  }
  read_routed_experts(service, body, request.prompts);
  read_adapters(service, body, request.prompts);
  request.bootstrap = read_bootstrap_fields(service, body, choices);
}

std::vector<TokenId> read_token_ids(const Service& service, const Field& list, int64_t limit) {
  const int64_t count = list.length(limit);
  std::vector<TokenId> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    // Naming each item would cost far more than reading it.
    const auto* plain = list.json()[i].get_ptr<const Json::number_unsigned_t*>();
    const bool is_good = plain != nullptr && std::cmp_less(*plain, service.options.vocab);
    ids[i] = is_good ? static_cast<TokenId>(*plain)
                     : static_cast<TokenId>(list.item(i).integer(0, service.options.vocab - 1));
  }
  return ids;
}

Named<Prompt::Content> read_prompt(const Service& service, const Field& prompt) {
  const Json& value = prompt.json();
  if (value.is_string()) return {prompt.text(), prompt.name()};
  if (!value.is_array() || value.empty()) throw prompt.must_be("text or a list of token ids");
  return {read_token_ids(service, prompt, INT64_MAX), prompt.name()};
}

bool is_batch(const Field& prompts) {
  return prompts.is_list() && !prompts.json().empty() && !prompts.json().front().is_number();
}

std::vector<Field> split_prompts(const Field& prompts) {
  return is_batch(prompts) ? prompts.items(kMaxSequences) : std::vector{prompts};
}

std::shared_ptr<OutputSettings> read_output(const Service& service, const Field& params,
                                            const SamplingFieldNames& names) {
  if (const Field custom = params["custom_params"];
      custom && custom.json().contains("thinking_budget")) {
    throw custom["thinking_budget"].error("is not supported; only the whole output can be limited");
  }
  auto output = std::make_shared<OutputSettings>();
  output->constraint = read_constraint(params);
  output->sampling = read_sampling(service, params, names.defaults);
  output->ignore_eos = params["ignore_eos"].flag(false);
  output->seed = read_seed(params[names.seed]);

  const Field most = params[names.max_tokens];
  output->max_tokens.field = most.name();
  if (most) output->max_tokens.value = most.integer(0, INT32_MAX);
  const bool is_null = params && params.json().contains(names.max_tokens);  // It lifts the limit.
  if (!is_null) output->usual_max_tokens = names.usual_max_tokens.value_or(INT32_MAX);
  const Field least = params[names.min_tokens];
  output->min_tokens = {least.integer(0, INT32_MAX, 0), least.name()};
  output->choices = {params["n"].integer(1, kMaxChoices, 1), params["n"].name()};

  output->text.skip_special_tokens = params["skip_special_tokens"].flag(true);
  output->text.stop = read_stops(service, params[names.stop]);
  output->text.stop_regex = read_stops(service, params["stop_regex"]);
  output->text.no_stop_trim = params["no_stop_trim"].flag(false);
  output->stop_field = params[names.stop].name();
  output->stop_regex_field = params["stop_regex"].name();
  output->stream_interval =
      params["stream_interval"].integer(1, INT32_MAX, service.options.stream_interval);
  return output;
}

std::shared_ptr<OutputSettings> read_agent_output(const Service& service, const Field& body,
                                                  const char* max_tokens, const char* stop,
                                                  std::initializer_list<Field> formats) {
  std::shared_ptr<OutputSettings> output = read_output(
      service, body, {max_tokens, "min_tokens", "seed", {}, service.options.chat_defaults, stop});
  output->usual_max_tokens = std::exchange(output->max_tokens.value, {}).value_or(INT32_MAX);
  for (const Field& format : formats) add_response_format(format, output->constraint);
  return output;
}

std::string read_label(const Field& field, const std::string& fallback) {
  std::string label = field.text(fallback);
  if (field && std::ssize(label) > kMaxLabelBytes) {
    throw field.error(fmt::format("is over the limit of {} bytes", kMaxLabelBytes));
  }
  return label;
}

std::string read_cache_salt(const Field& salt, const Field& extra_key) {
  const std::string first = read_label(salt, "");
  return fmt::format("{}:{}{}", first.size(), first, read_label(extra_key, ""));
}

int64_t max_top_logprobs(const Service& service) {
  return std::min(service.options.vocab, +RequestLimits::kTopLogprobs);
}

}  // namespace shoal::api
