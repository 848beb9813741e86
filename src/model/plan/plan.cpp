#include "model/plan/plan.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "model/decoder/drafting.h"
#include "model/decoder/model_weights.h"
#include "model/parallel/expert_slots.h"
#include "model/plan/adapter_memory.h"
#include "model/plan/buffers.h"
#include "model/plan/exchange.h"
#include "model/plan/offload_plan.h"
#include "model/plan/pipeline_plan.h"
#include "model/plan/reserve.h"
#include "model/plan/resolve_limits.h"
#include "model/plan/size_host_tier.h"
#include "model/plan/size_kv.h"
#include "model/plan/size_states.h"
#include "model/plan/weight_counter.h"

namespace shoal {
namespace {

constexpr int64_t kShortRequestTokens = 256;
constexpr int64_t kAdapterKernels = 16;  // In a layer's part of a graph, at most.

Workload workload_of(const MemoryPlan& plan, const PlanOptions& options,
                     const ModelWeights& weights) {
  const ModelConfig& model = plan.model;
  const StepLimits& limits = plan.limits;
  Workload work{.max_tokens = limits.tokens,
                .max_length = limits.context_length,
                .max_logit_rows = limits.logit_rows,
                .hidden = model.hidden,
                .vocab = model.vocab,
                .fp8_cache = options.fp8_kv,
                .deterministic = options.deterministic,
                .power_of_two_scales = model.quantization.power_of_two_scales};
  if (model.streams) {
    work.streams = model.streams->count;
    work.delays_reads = model.streams->delay_reads;
  }
  if (plan.adapters.slots > 0) work.low_rank = plan.adapters.rank;
  work.snapshots = model.snapshots_before(model.layer_count());
  if (limits.mtp && model.draft_model) declare_feature_calls(model.hidden, work);
  for (const Sublayer* sublayer : weights.sublayers()) sublayer->declare_calls(limits, work);
  return work;
}

// CPU ranks share what their node's n-gram tables leave.
int64_t rank_memory(const ModelConfig& model, const Hardware& hardware, int64_t node_ranks) {
  if (hardware.gpu) return hardware.memory_bytes;
  const int64_t tables = model.ngram_table_bytes();
  if (tables < hardware.memory_bytes) return (hardware.memory_bytes - tables) / node_ranks;
  throw DoesNotFit(ErrorKind::kInvalid,
                   fmt::format("the model does not fit: its n-gram tables alone take {}, of {}",
                               format_bytes(tables), format_bytes(hardware.memory_bytes)),
                   "use a machine with more memory");
}

void take_traits(std::span<const Layer> layers, MemoryPlan& plan) {
  plan.extra_kernels = 0;
  for (const Layer& layer : layers) {
    if (!layer.attention) continue;
    const AttentionTraits traits = layer.attention->traits();
    plan.attention_heads = std::max(plan.attention_heads, traits.heads);
    plan.extra_kernels = std::max(plan.extra_kernels, traits.extra_kernels);
  }
  if (plan.model.streams) plan.extra_kernels += ResidualNorm::kStreamKernels;
  if (plan.adapters.slots > 0) plan.extra_kernels += kAdapterKernels;
}

int64_t fixed_workspace_bytes(const MemoryPlan& plan, ModelWeights& weights, const Sizing& sizing) {
  int64_t bytes = sizing.scratch_bytes(plan.workload);
  const Allocate count = [&](int64_t more) {
    bytes += aligned(more);
    return nullptr;
  };
  declare_workspace(plan, weights, sizing, count);
  declare_tables(plan, weights.layers, count);
  declare_step_arrays(plan.model, plan.limits, count);
  if (!plan.layout.is_last_stage()) return bytes;
  declare_draft_space(plan.limits, count);
  declare_draft_arrays(plan.limits, count);
  return bytes;
}

void size_adapters(MemoryPlan& plan, const ModelWeights& weights, const Sizing& sizing) {
  plan.bytes.adapters = 0;
  const Allocate count = [&](int64_t more) {
    plan.bytes.adapters += aligned(more);
    return nullptr;
  };
  plan.expert_adapter_bytes =
      declare_adapters(plan, weights.sites, sizing, count).most_expert_bytes();
}

// The limits, and all that follows from them but the caches.
void size_steps(MemoryPlan& plan, ModelWeights& weights, const PlanOptions& options,
                const Hardware& hardware, const Sizing& sizing) {
  plan.limits = resolve_limits(plan.model, plan.layout, options, hardware);
  take_traits(weights.layers, plan);
  plan.workload = workload_of(plan, options, weights);
  plan.bytes.workspace = fixed_workspace_bytes(plan, weights, sizing);
  size_adapters(plan, weights, sizing);
  plan.bytes.exchange = exchange_bytes(plan, sizing);
  plan.bytes.reserve = reserve_bytes(plan, hardware);
}

void warn_of_states(const MemoryPlan& plan, const PlanOptions& options,
                    std::vector<std::string>& warnings) {
  if (!plan.limits.recurrent) {
    if (options.max_states || options.state_ratio)
      warnings.emplace_back("this model has no recurrent state, so the --mamba flags do nothing");
    return;
  }
  const int64_t groups = plan.layout.attention_groups;
  const int64_t asked = std::min(options.max_running_requests.value_or(0),
                                 options.running_requests_cap.value_or(INT64_MAX)) /
                        groups;
  if (options.max_states && plan.slots() < asked) {
    warnings.push_back(
        fmt::format("--max-mamba-cache-size {} lets {} of {} requests run at once; raise it or "
                    "drop it for more",
                    *options.max_states, plan.slots() * groups, asked * groups));
  }
  if (options.keeps_checkpoints() && plan.checkpoints < std::min(plan.slots(), plan.kv_pages)) {
    warnings.push_back(fmt::format(
        "{} running requests share {} checkpoints of recurrent state, so few prefixes will be "
        "reused; {} for more",
        plan.slots(), plan.checkpoints,
        options.max_states ? "raise --max-mamba-cache-size" : "lower --max-running-requests"));
  }
}

std::vector<std::string> warnings_for(const MemoryPlan& plan, const PlanOptions& options,
                                      const Hardware& hardware) {
  const StepLimits& limits = plan.limits;
  std::vector<std::string> warnings = adapter_warnings(plan.model, plan.adapters);
  if (plan.kv_tokens() < limits.context_length) {
    warnings.push_back(
        fmt::format("the KV pool holds {} tokens, so no request can reach the context length of {}",
                    plan.kv_tokens(), limits.context_length));
  }
  const bool takes_the_rest =
      hardware.gpu && !options.max_total_tokens && !options.mem_fraction_static;
  if (takes_the_rest && graph_bytes(plan) > plan.bytes.kv) {
    warnings.push_back(
        fmt::format("graphs take {}, and KV has {}; lower --cuda-graph-max-bs or "
                    "--max-running-requests for more",
                    format_bytes(graph_bytes(plan)), format_bytes(plan.bytes.kv)));
  }
  const int64_t each = plan.kv_tokens() / limits.requests;
  if (options.max_running_requests &&
      each < std::min(limits.context_length, +kShortRequestTokens)) {
    warnings.push_back(fmt::format(
        "{} running requests would get {} tokens of KV each, so --max-running-requests will "
        "hardly be reached",
        limits.requests, each));
  }
  if (options.max_total_tokens && plan.kv_pages < *options.max_total_tokens / limits.page_size) {
    warnings.push_back(fmt::format("--max-total-tokens asks for {}, and only {} fit",
                                   *options.max_total_tokens, plan.kv_tokens()));
  }
  if (options.window_ratio && plan.window_pages == 0) {
    warnings.emplace_back(
        "this model has no windowed layer, so --swa-full-tokens-ratio does nothing");
  }
  if ((options.max_running_requests || options.window_ratio) && plan.window_pages < plan.kv_pages &&
      plan.windowed_requests() < limits.requests) {
    warnings.push_back(
        fmt::format("the {} window pages let about {} of {} requests run at once; raise "
                    "--swa-full-tokens-ratio for more",
                    plan.window_pages, plan.windowed_requests(), limits.requests));
  }
  warn_of_states(plan, options, warnings);
  if (limits.draft_tokens < options.draft_tokens) {
    warnings.push_back(
        fmt::format("this model can undo {} drafts a step, so a request gets no more",
                    limits.draft_tokens - 1));
  }
  const int64_t sent = ceil_div(limits.draws(), plan.layout.attention_tp);
  if (plan.layout.exchange == ExpertExchange::kLowLatency && sent > options.dispatch_tokens) {
    warnings.push_back(fmt::format(
        "a rank may decode {} tokens a step and dispatches {} at a time, so a full batch takes {} "
        "rounds; raise SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK for fewer",
        sent, options.dispatch_tokens, ceil_div(sent, options.dispatch_tokens)));
  }
  const int64_t chunk = ceil_div(limits.prefill_tokens, plan.layout.attention_tp * limits.lanes);
  if (!options.deterministic && limits.normal_tokens > 0 && chunk > limits.normal_tokens) {
    warnings.push_back(
        fmt::format("a full prefill chunk takes {} rounds of the all-to-all; lower "
                    "--chunked-prefill-size for one",
                    ceil_div(chunk, limits.normal_tokens)));
  }
  if (options.experts.overlap_tokens && limits.lanes == 1) {
    warnings.emplace_back(
        plan.layout.exchange == ExpertExchange::kGather
            ? "no experts are on other ranks, so --enable-two-batch-overlap does nothing"
            : "--enable-two-batch-overlap does nothing beside context parallelism");
  }
  const bool sets_graphs = options.graph_max_batch || !options.graph_batches.empty();
  if (sets_graphs && options.max_running_requests && !limits.graph_batches.empty() &&
      limits.graph_batches.back() < limits.requests) {
    warnings.push_back(fmt::format(
        "up to {} requests may run and graphs end at {}, so larger batches decode without one",
        limits.requests, limits.graph_batches.back()));
  }
  return warnings;
}

}  // namespace

MemoryPlan plan_stage(const ModelConfig& model, const PlanOptions& options,
                      const Hardware& hardware, const Sizing& sizing) {
  return options.offload.is_wanted() ? plan_offloading(model, options, hardware, sizing)
                                     : plan_device(model, options, hardware, sizing, {});
}

MemoryPlan make_plan(const ModelConfig& model, const PlanOptions& options, const Hardware& hardware,
                     const Sizing& sizing) {
  if (options.layout.pp > 1) return plan_pipeline(model, options, hardware, sizing);
  MemoryPlan plan = plan_stage(model, options, hardware, sizing);
  size_host_tier(plan, options, hardware);
  return plan;
}

MemoryPlan plan_device(const ModelConfig& model, const PlanOptions& options,
                       const Hardware& hardware, const Sizing& sizing, const ExpertSplit& split) {
  Refusals refusals;
  without_refused_limits(model, options, refusals);
  refusals.throw_if_any();
  LayoutOptions wanted = options.layout;
  // Partial sums over whole experts would differ from one rank's, and dispatch has none.
  if (options.deterministic && wanted.ep == wanted.tp &&
      wanted.exchange == ExpertExchange::kGather) {
    wanted.exchange = ExpertExchange::kAuto;
  }
  MemoryPlan plan;
  plan.model = model;
  plan.split = split;
  plan.adapters = options.adapters;
  plan.adapters.reaches_experts = !options.offload.is_wanted();
  plan.layout = make_layout(model, wanted);
  plan.layout.stage = options.stage.value_or(0);
  allow_for(options.experts, options.deterministic, model, plan.layout);

  if (plan.layout.exchange != ExpertExchange::kGather && plan.layout.all_slots() > kMostAddressed) {
    throw invalid(fmt::format("a layer has {} slots for experts, and an all-to-all reaches {}",
                              plan.layout.all_slots(), kMostAddressed),
                  "lower --ep-num-redundant-experts, or drop --moe-a2a-backend");
  }

  WeightCounter counter(sizing);
  ModelWeights weights = declare_weights(model, plan.layout, options.mtp, counter);
  if (weights.head) plan.head = weights.head->shape();

  plan.rank_memory_bytes = rank_memory(model, hardware, wanted.node_ranks());
  plan.bytes.weights = counter.bytes();
  size_steps(plan, weights, options, hardware, sizing);
  price_caches(plan, weights.layers, sizing);
  if (plan.limits.recurrent && !options.slots) {
    // Fewer requests need smaller workspaces and fewer graphs too.
    const auto with_slots = [&](int64_t slots) {
      PlanOptions fewer = options;
      fewer.slots = slots;
      MemoryPlan other = plan;
      size_steps(other, weights, fewer, hardware, sizing);
      return other;
    };
    plan = with_slots(count_slots(plan, options, hardware, [&](int64_t slots) {
      return cache_room(with_slots(slots), options);
    }));
  }
  price_host_tier(plan, weights.layers, options, sizing);
  size_kv(plan, weights.layers, options, hardware, sizing);
  plan.warnings = warnings_for(plan, options, hardware);
  return plan;
}

}  // namespace shoal
