#include "server/app/server_info.h"

#include "base/arithmetic.h"
#include "model/plan/plan_report.h"

namespace shoal {

using Json = nlohmann::ordered_json;

namespace {

// As --quantization spells it.
Json quantization_name(const Quantization& weights) {
  const std::string flag = weights.flag();
  return flag.empty() ? Json() : Json(flag);
}

template <class Format>
Json name_of(const Format* format) {
  return format != nullptr ? Json(format->name) : Json();
}

Json json_of(FieldType type, const std::string& value) {
  if (type == FieldType::kText) return value;
  const Json parsed = Json::parse(value);
  return type == FieldType::kReal ? Json(parsed.get<double>()) : parsed;
}

// Null for a field that has no value.
Json json_of(const Flag& flag) {
  const FlagValues values = flag.current();
  if (values.empty() || (values[0].empty() && !flag.is_given())) return {};
  if (flag.is_secret) return "<redacted>";
  if (!flag.takes_list()) return json_of(flag.type, values[0]);
  Json list;
  for (const std::string& value : values) list.push_back(json_of(flag.type, value));
  return list;
}

const char* algorithm_of(const MemoryPlan& plan) {
  if (!plan.limits.mtp) return "NGRAM";
  if (!plan.model.draft_model) return "EAGLE";
  return plan.limits.drafts_blocks() ? "DSPARK" : "EAGLE3";
}

}  // namespace

Json model_info(const Options& options, const ServerOptions& server, const ModelConfig& model) {
  return {{"model_path", options.model.path},
          {"tokenizer_path", options.model.tokenizer_path},
          {"is_generation", true},
          {"preferred_sampling_params", nullptr},
          {"weight_version", server.weight_version},
          {"has_image_understanding", false},
          {"has_audio_understanding", false},
          {"model_type", model.model_type},
          {"architectures", model.architectures}};
}

Json server_info(const Invocation& call, const MemoryPlan& plan, const api::ReplyOptions& replies,
                 const std::string& device, uint16_t port) {
  const auto gib = [](int64_t bytes) { return static_cast<double>(bytes) / kGiB; };
  const bool speculates = plan.limits.draft_tokens > 1;
  const bool offloads = plan.split.offloads();
  const Json state{{"effective_max_running_requests_per_dp", plan.limits.requests},
                   {"memory_usage",
                    {{"weight", gib(plan.bytes.weights)},
                     {"kvcache", gib(plan.bytes.kv + plan.bytes.state)},
                     {"token_capacity", plan.kv_tokens()},
                     {"graph", 0.0}}}};
  const Json settled{
      {"quantization", quantization_name(plan.model.quantization)},
      {"device", device},
      {"port", port},
      {"tool_call_parser", name_of(replies.tool_format)},
      {"reasoning_parser", name_of(replies.reasoning_format)},
      {"default_chat_template_kwargs", replies.template_defaults},
      {"watchdog_timeout", step_limit_seconds(call.options, device)},
      {"tp_size", plan.layout.ranks},
      {"ep_size", plan.layout.expert_groups},
      {"attn_cp_size", plan.layout.attention_cp},
      {"dcp_size", plan.layout.kv_ways},
      {"nnodes", plan.layout.all_nodes},
      {"enable_dp_attention", plan.layout.attention_groups > 1},
      {"enable_eplb", call.options.plan.experts.rebalance},
      {"offload_experts", offloads},
      {"kt_num_gpu_experts",
       offloads ? Json(plan.split.resident * plan.layout.expert_groups) : Json()},
      {"kt_gpu_prefill_token_threshold", offloads ? Json(plan.split.stream_tokens) : Json()},
      {"kt_enable_dynamic_expert_update", plan.split.swaps_per_step > 0},
      {"enable_two_batch_overlap", plan.limits.lanes > 1},
      {"speculative_algorithm", speculates ? Json(algorithm_of(plan)) : Json()},
      {"speculative_num_steps", speculates ? Json(plan.limits.draft_tokens - 1) : Json()},
      {"speculative_num_draft_tokens", speculates ? Json(plan.limits.draft_tokens) : Json()},
      {"context_length", plan.limits.context_length},
      {"page_size", plan.limits.page_size},
      {"max_total_tokens", plan.kv_tokens()},
      {"max_total_num_tokens", plan.kv_tokens()},
      {"max_req_input_len", plan.longest_request() - 1},
      {"max_mamba_cache_size",
       plan.limits.recurrent ? Json(plan.slots() + plan.checkpoints) : Json()},
      {"mamba_ssm_dtype", plan.limits.recurrent ? Json("float32") : Json()},
      {"max_running_requests", plan.limits.requests},
      {"chunked_prefill_size", plan.limits.prefill_tokens},
      {"disable_cuda_graph", plan.limits.graph_batches.empty()},
      {"cuda_graph_bs", plan.limits.graph_batches},
      {"numa_layout", numa_info(call.options)},
      {"plan", plan_json(plan, plan.longest_request())},
      {"internal_states", Json::array({state})}};

  Json info{{"version", SHOAL_VERSION}};
  for (const Flag& flag : call.flags.entries()) {
    if (flag.names.empty() || flag.treatment != Treatment::kHonoured) continue;
    std::string key(flag.names[0]);
    std::ranges::replace(key, '-', '_');
    info[key] = json_of(flag);
  }
  info.update(settled);
  return info;
}

Json numa_info(const Options& options) {
  const NumaChoice& choice = options.layout_wishes.numa;
  if (choice.summary.empty()) return {};
  return {{"summary", choice.summary}, {"flags", choice.flags}, {"rank_nodes", choice.rank_nodes}};
}

Json libraries_info(const std::vector<RankReport>& ranks) {
  bool fa3 = true;
  DeepGemmUse deep_gemm{true, true, true};
  for (const RankReport& rank : ranks) {
    fa3 &= rank.libraries.fa3;
    deep_gemm.dense &= rank.libraries.deep_gemm.dense;
    deep_gemm.experts &= rank.libraries.deep_gemm.experts;
    deep_gemm.index &= rank.libraries.deep_gemm.index;
  }
  const char* dense = deep_gemm.dense ? "deep_gemm" : "shoal";
  return {{"attention_backend", fa3 ? "fa3" : "shoal"},
          {"fp8_gemm_backend", dense},
          {"fp8_gemm_runner_backend", dense},  // SGLang's name for it.
          {"moe_runner_backend", deep_gemm.experts ? "deep_gemm" : "shoal"},
          {"dsa_paged_mqa_logits_backend", deep_gemm.index ? "deepgemm" : "shoal"}};
}

Json transports_info(const Options& options, const std::vector<RankReport>& ranks) {
  Json kv;
  if (options.plan.role != Role::kWhole) {
    for (const RankReport& rank : ranks) {
      kv.push_back({{"same_machine", rank.kv_transports.same_machine},
                    {"network", rank.kv_transports.network}});
    }
  }
  Json links;
  for (const RankReport& rank : ranks) {
    if (rank.links.library.empty()) continue;
    links.push_back({{"library", rank.links.library}, {"transports", rank.links.transports}});
  }
  const std::string& low_latency = ranks[0].links.low_latency;
  return {{"ranks", links},
          {"low_latency", low_latency.empty() ? Json() : Json(low_latency)},
          {"kv", kv}};
}

}  // namespace shoal
