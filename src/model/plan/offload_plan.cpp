#include "model/plan/offload_plan.h"

#include <cmath>
#include <ranges>

#include "base/refusals.h"
#include "base/units.h"
#include "model/decoder/model_weights.h"
#include "model/plan/weight_counter.h"

namespace shoal {
namespace {

// Streaming 4-bit weights at 50 GB/s takes as long as a CPU of 5 TFLOPS takes for about this many
// tokens, where each chooses one expert in 32.
constexpr int64_t kStreamTokens = 1024;
constexpr int64_t kLongRoundTokens = 2048;         // Where prefill stays on the CPU.
constexpr int64_t kSwapBytesPerStep = 128 * kMiB;  // Each way: about 5 ms in all.
constexpr const char* kUnconvertible =
    "experts in F16 or F32, or that are only partly quantised, are neither streamed nor moved";

void check_offload_options(const ModelConfig& model, const PlanOptions& options,
                           const Hardware& hardware) {
  const OffloadOptions& offload = options.offload;
  Refusals refusals;
  const auto refuse = [&](bool applies, std::string_view cause, std::string remedy) {
    if (applies)
      refusals.add(invalid(fmt::format("{} {}", offload.flag, cause), std::move(remedy)));
  };
  refuse(!hardware.gpu, "takes experts off a GPU, and this server has none",
         "drop it, or use --device cuda");
  refuse(!model.moe, "offloads only routed experts, and this model has none",
         "drop it; use more GPUs, or --device cpu");
  refuse(options.layout.lost_ranks.has_value(), "cannot be combined with --max-lost-ranks",
         "drop one of the two; with --dp-size, a lost rank then ends only its replica");
  refuse(options.layout.redundant_experts > 0, "cannot be combined with redundant experts",
         "drop --ep-num-redundant-experts");
  const bool has_groups = options.layout.ep > 1;
  refuse(options.experts.rebalance && has_groups,
         "keeps each expert on its rank, and --enable-eplb would move it to another",
         "drop --enable-eplb; the busiest experts of each rank still move to its GPU");
  if (options.deterministic) {
    constexpr const char* kWhy =
        "under --enable-deterministic-inference, since the CPU and the GPU round differently";
    refuse(offload.moves.value_or(false) || (options.experts.rebalance && !has_groups),
           fmt::format("cannot move experts {}", kWhy),
           "drop --kt-enable-dynamic-expert-update and --enable-eplb");
    refuse(offload.stream_tokens.value_or(0) > 0, fmt::format("cannot stream weights {}", kWhy),
           "drop --kt-gpu-prefill-token-threshold");
    refuse(offload.follows_memory(), fmt::format("cannot go by free memory {}", kWhy),
           "give --kt-num-gpu-experts");
  }
  refusals.throw_if_any();
}

// Whether experts in this format are what KTransformers' method runs.
bool suits_method(WeightFormat format, bool is_gguf, std::string_view method) {
  if (method == "BF16") return has_codes_of(format, DType::kBF16);
  if (method == "FP8") return has_fp8_codes(format) && !has_row_scales(format);
  if (method == "FP8_PERCHANNEL") return has_row_scales(format);
  if (method == "RAWINT4") return is_integer(format) && bits_of(format) == 4;
  if (method == "MXFP4") return has_fp4_codes(format) && !has_factor(format);
  return method == "LLAMAFILE" && is_gguf;
}

class OffloadPlanner {
 public:
  OffloadPlanner(const ModelConfig& model, const PlanOptions& options, const Hardware& hardware,
                 const Sizing& sizing)
      : model_(model), options_(options), hardware_(hardware), gpu_(sizing) {
    const OffloadOptions& asked = options.offload;
    options_.experts.rebalance = false;
    layout_ = make_layout(model, options.layout);
    layout_.stage = options.stage.value_or(0);
    WeightCounter counter(sizing);
    declare_weights(model, layout_, options.mtp, counter);
    for (const FfnShape& shape : counter.ffn_shapes()) {
      if (shape.count != slots()) continue;
      const int64_t bytes = hardware.host.sizing->packed_bytes(with_count(shape, 1));
      slot_bytes_ += bytes;
      largest_expert_ = std::max(largest_expert_, bytes);
      if (!format_) format_ = shape.format;
      are_convertible_ &= is_convertible(shape);
    }
    if (slots() < 2 || !format_) {
      throw invalid(fmt::format("{} needs two or more experts of a layer on each rank", asked.flag),
                    "lower --ep-size, or drop the flag");
    }
    const bool may_cross = are_convertible_ && !options.deterministic;
    moves_ = options.experts.rebalance || asked.moves.value_or(may_cross);
    stream_tokens_ = asked.stream_tokens.value_or(may_cross ? kStreamTokens : 0);
    if (!are_convertible_ && (moves_ || stream_tokens_ > 0)) {
      throw invalid(kUnconvertible,
                    "drop --kt-gpu-prefill-token-threshold, --kt-enable-dynamic-expert-update and "
                    "--enable-eplb");
    }
    if (!asked.method.empty() &&
        !suits_method(*format_, model.quantization.gguf != nullptr, asked.method)) {
      throw invalid(fmt::format("--kt-method is {}, and the model's experts are {}", asked.method,
                                format_name(*format_)),
                    "drop it, since the CPU runs experts in the format that the GPU has them in");
    }
  }

  MemoryPlan plan() const {
    const OffloadOptions& asked = options_.offload;
    const int64_t resident = asked.resident           ? *asked.resident
                             : asked.follows_memory() ? most_with_room_for_kv()
                                                      : asked_for();
    MemoryPlan plan = explained(resident);
    if (resident == slots())
      plan.warnings.push_back(
          fmt::format("every expert is on the GPU, so {} does nothing", asked.flag));
    if (!are_convertible_) plan.warnings.emplace_back(kUnconvertible);
    if (asked.gpu_experts && !asked.gpu_share && *asked.gpu_experts < layout_.all_slots() &&
        *asked.gpu_experts % layout_.expert_groups != 0) {
      plan.warnings.push_back(fmt::format(
          "--kt-num-gpu-experts {} does not divide over {} expert groups, so the GPUs hold {}",
          *asked.gpu_experts, layout_.expert_groups, resident * layout_.expert_groups));
    }
    if (asked.stream_tokens > plan.limits.tokens * layout_.attention_groups) {
      plan.warnings.push_back(fmt::format(
          "no step reaches --kt-gpu-prefill-token-threshold {}, so weights are never streamed; "
          "raise --chunked-prefill-size",
          *asked.stream_tokens));
    }
    if (!host_has_room(plan)) {
      const int64_t tables = model_.ngram_table_bytes();
      throw DoesNotFit(
          ErrorKind::kInvalid,
          fmt::format(
              "the offloaded experts do not fit: a node's {} rank{} {} of host memory for "
              "them, and it has {}{}",
              node_ranks(), node_ranks() == 1 ? " needs" : "s need",
              format_bytes(node_ranks() * plan.host.total()), format_bytes(host_room()),
              tables > 0 ? fmt::format(" beside {} of n-gram tables", format_bytes(tables)) : ""),
          fmt::format("{}use more host memory, more GPUs or a smaller quantisation",
                      asked.follows_memory() ? "" : "keep more experts on the GPU, or "));
    }
    return plan;
  }

 private:
  int64_t slots() const { return layout_.experts_per_rank; }
  int64_t node_ranks() const { return options_.layout.node_ranks(); }
  int64_t host_room() const {
    return std::max<int64_t>(hardware_.host.memory_bytes - model_.ngram_table_bytes(), 0);
  }
  bool host_has_room(const MemoryPlan& plan) const {
    return node_ranks() * plan.host.total() <= host_room();
  }

  int64_t asked_for() const {
    const OffloadOptions& asked = options_.offload;
    const auto allowed = static_cast<int64_t>(asked.host_gib * kGiB) / slot_bytes_;
    int64_t resident = slots() - std::clamp<int64_t>(allowed, 1, slots());
    if (asked.gpu_experts) resident = std::min(*asked.gpu_experts / layout_.expert_groups, slots());
    if (asked.gpu_share)
      resident = static_cast<int64_t>(*asked.gpu_share * static_cast<double>(slots()));
    if (asked.host_gib == 0 || slots() - resident <= allowed) return resident;
    const int64_t bytes = (slots() - resident) * slot_bytes_;
    throw invalid(fmt::format("--cpu-offload-gb {} is less than the {} that {} of each layer's "
                              "experts take",
                              asked.host_gib, format_bytes(bytes), slots() - resident),
                  fmt::format("use {} or more", ceil_div(bytes, kGiB)));
  }

  MemoryPlan with_resident(int64_t resident) const {
    if (resident == slots()) return plan_device(model_, options_, hardware_, gpu_, {});
    ExpertSplit split{.slots = slots(), .resident = resident};
    split.pools = std::min(hardware_.host.pools, split.offloaded());
    split.stream_tokens = stream_tokens_;
    if (split.stream_tokens == 0 || split.stream_tokens > split.round_tokens)
      split.round_tokens = kLongRoundTokens;
    if (moves_ && resident > 0)
      split.swaps_per_step = std::max<int64_t>(kSwapBytesPerStep / largest_expert_, 1);
    PlanOptions options = options_;
    options.experts.count_load |= split.swaps_per_step > 0;
    const SplitSizing sizing(gpu_, *hardware_.host.sizing, split);
    MemoryPlan plan = plan_device(model_, options, hardware_, sizing, split);
    plan.host = {.weights = split.offloaded() * slot_bytes_,
                 .workspace = sizing.host_scratch_bytes(plan.workload),
                 .threads = split.pools * hardware_.host.threads};
    return plan;
  }

  std::optional<MemoryPlan> attempt(int64_t resident) const {
    try {
      return with_resident(resident);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Of the counts below `end`, the last for which it holds, or -1. It holds for all before that.
  static int64_t last_where(int64_t end, const std::function<bool(int64_t)>& holds) {
    const auto counts = std::views::iota(int64_t{0}, end);
    return static_cast<int64_t>(std::ranges::partition_point(counts, holds) - counts.begin()) - 1;
  }

  // KV keeps --max-total-tokens, or one full context, unless the host then has too little room.
  int64_t most_with_room_for_kv() const {
    const MemoryPlan emptiest = with_resident(0);
    const int64_t tokens = options_.max_total_tokens.value_or(emptiest.limits.context_length);
    const int64_t pages = std::min(tokens / emptiest.limits.page_size, emptiest.kv_pages);
    if (const auto whole = attempt(slots()); whole && whole->kv_pages >= pages) return slots();
    return last_where(slots(), [&](int64_t resident) {
      const std::optional<MemoryPlan> plan = attempt(resident);
      if (!plan || plan->kv_pages >= pages) return plan.has_value();
      return !host_has_room(with_resident(resident - 1));
    });
  }

  MemoryPlan explained(int64_t resident) const {
    try {
      return with_resident(resident);
    } catch (const DoesNotFit& error) {
      const int64_t most =
          last_where(resident, [&](int64_t fewer) { return attempt(fewer).has_value(); });
      if (most < 0) throw;
      throw DoesNotFit(
          ErrorKind::kInvalid, error.what(),
          fmt::format("at most {} of each layer's experts fit, not {}, which is --cpu-offload-gb "
                      "{}; --offload-experts alone leaves room for KV too",
                      most * layout_.expert_groups, resident * layout_.expert_groups,
                      ceil_div((slots() - most) * slot_bytes_, kGiB)));
    }
  }

  const ModelConfig& model_;
  PlanOptions options_;
  const Hardware& hardware_;
  const Sizing& gpu_;
  Layout layout_;
  bool are_convertible_ = true;
  bool moves_ = false;
  int64_t stream_tokens_ = 0;
  int64_t slot_bytes_ = 0;  // On the host, of one expert in every layer.
  int64_t largest_expert_ = 0;
  std::optional<WeightFormat> format_;  // The first layer's.
};

}  // namespace

MemoryPlan plan_offloading(const ModelConfig& model, const PlanOptions& options,
                           const Hardware& hardware, const Sizing& sizing) {
  check_offload_options(model, options, hardware);
  return OffloadPlanner(model, options, hardware, sizing).plan();
}

}  // namespace shoal
