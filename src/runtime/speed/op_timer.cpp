#include "runtime/speed/op_timer.h"

#include <cmath>

#include "base/error.h"
#include "compute/ops/fp8_cache.h"
#include "compute/ops/message_ops.h"

namespace shoal::speed {
namespace {

// A kernel is bound by memory if its bytes alone would take this share of its time.
constexpr double kMemoryBoundShare = 2.0 / 3;
// Of a sequence's tokens, those whose keys are counted.
constexpr int64_t kSampledTokens = 16;
// Four fifths of what 16 lanes of PCIe 5 carry.
constexpr double kBusBytesASecond = 50e9;

template <class T, int Rank>
double bytes_in(const View<T, Rank>& view) {
  return view.data == nullptr ? 0 : real(view.elements()) * sizeof(T);
}

template <class Byte, int Rank>
double bytes_in(const UntypedView<Byte, Rank>& view) {
  return view.data == nullptr ? 0 : real(view.elements() * size_of(view.type));
}

// A view that is both read and written is given twice.
double bytes_of(const auto&... views) { return (bytes_in(views) + ...); }

double entry_bytes(const KvLayer& cache) { return real(cache.shape[2] * size_of(cache.type)); }

// Calls `visit(count, sequence)` for each run of like sequences that are not padding.
void for_each_run(const Sequences& sequences, const auto& visit) {
  const std::span all(sequences.rows.data, sequences.rows.shape[0]);
  for (size_t first = 0, end = 0; first < all.size(); first = end) {
    const Sequence& sequence = all[first];
    while (end < all.size() && all[end].tokens == sequence.tokens &&
           all[end].length == sequence.length) {
      ++end;
    }
    if (sequence.length > 0) visit(static_cast<double>(end - first), sequence);
  }
}

// The mean of `keys_at(position)` over a sequence's tokens.
double mean_keys(const Sequence& sequence, const auto& keys_at) {
  const int64_t samples = std::min<int64_t>(sequence.tokens, kSampledTokens);
  int64_t keys = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t token = (2 * i + 1) * sequence.tokens / (2 * samples);
    keys += keys_at(sequence.length - sequence.tokens + token);
  }
  return real(keys) / real(samples);
}

double mean_causal_keys(int64_t tokens, int64_t length) {
  return real(2 * length - tokens + 1) / 2;
}

const KernelRate& kernel_of(const Rates& rates, std::string_view name) {
  const auto found = rates.kernels.find(std::string(name));
  if (found != rates.kernels.end()) return found->second;
  throw invalid(
      fmt::format("the rates of {:?} have no {}, which this model calls", rates.device, name),
      "measure them again with `shoal check --json`");
}

Bound bound_of(double seconds, double reading_seconds) {
  return reading_seconds >= kMemoryBoundShare * seconds ? Bound::kMemory : Bound::kCompute;
}

}  // namespace

const KernelRate& OpTimer::kernel(const std::string& name) const { return kernel_of(rates_, name); }

const KernelRate& OpTimer::gemm_rate(WeightFormat format) {
  const KernelRate*& rate = gemm_rates_[format];
  if (rate == nullptr) rate = &kernel(gemm_kernel(format));
  return *rate;
}

const KernelRate& OpTimer::attention_rate(AttentionKind kind, const KvLayer& cache) {
  const bool fp8 = cache.type == DType::kFp8;
  const KernelRate*& rate = attention_rates_[{kind, fp8}];
  if (rate == nullptr) rate = &kernel(attention_kernel(kind, fp8));
  return *rate;
}

void OpTimer::spend(Part part, double latency_seconds, const Work& work) {
  const double reading = work.bytes / rates_.memory_bytes_a_second;
  timeline_.spent.add(part, Bound::kLaunches, latency_seconds);
  timeline_.spent.add(part, bound_of(work.seconds, reading), std::max(work.seconds, reading));
}

// GEMMs

void OpTimer::gemm(Part part, const Gemm& call) {
  const KernelRate& rate = gemm_rate(call.format);
  spend(part, real(call.launches) * rate.latency_seconds, work_of(call, rate));
}

OpTimer::Work OpTimer::work_of(const Gemm& call, const KernelRate& rate) {
  return {real(call.weights) * rate.seconds_a_value(call.rows) +
              call.rows * real(call.row_values) * rate.seconds_an_activation,
          real(call.weights) * call.bytes_a_weight.value_or(bytes_a_weight(call.format)) +
              call.row_bytes * call.rows};
}

OpTimer::Gemm OpTimer::gemm_of(const FfnShape& shape, double rows, DType type) {
  double bytes = 0;
  for (const FfnPart part : kFfnParts) bytes += bytes_a_weight(shape.format_of(part));
  return {shape.format,
          3 * shape.hidden * shape.width,
          rows,
          2 * shape.hidden + 3 * shape.width,
          real(2 * shape.hidden * size_of(type)),
          2,
          bytes / 3};
}

template <class In, class Out>
OpTimer::Gemm OpTimer::gemm_of(WeightFormat format, int64_t weights, const In& in, const Out& out) {
  const int64_t rows = std::max<int64_t>(in.shape[0], 1);
  return {format, weights, real(rows), (in.elements() + out.elements()) / rows,
          bytes_of(in, out) / real(rows)};
}

void OpTimer::run(const Linear& op) {
  const MatrixShape& shape = op.weight->shape();
  Gemm call = gemm_of(shape.format, shape.rows() * shape.columns, op.in, op.out);
  double bytes = 0;
  for (int64_t part = 0; part < std::ssize(shape.part_rows); ++part)
    bytes += real(shape.part_rows[part]) * bytes_a_weight(shape.format_of(part));
  call.bytes_a_weight = bytes / real(shape.rows());
  gemm(Part::kGemms, call);
}

void OpTimer::run(const FeedForward& op) {
  gemm(Part::kGemms, gemm_of(op.weights->shape(), real(op.in.shape[0]), op.out.type));
}

void OpTimer::run(const MlaAbsorb& op) {
  const MlaUpShape& up = op.weights->shape();
  gemm(Part::kGemms, gemm_of(up.format, up.heads * up.nope * up.latent, op.query, op.out));
}

void OpTimer::run(const MlaValues& op) {
  const MlaUpShape& up = op.weights->shape();
  gemm(Part::kGemms, gemm_of(up.format, up.heads * up.value * up.latent, op.in, op.out));
}

// Experts

void OpTimer::run(const Route& op) {
  timeline_.round = {op.rule, op.logits.shape[1], op.slots.shape[1], op.slots.shape[0]};
  row_op(bytes_of(op.logits, op.slots, op.weights));
}

// Every rank waits for the busiest. Spare slots lighten its load only if experts were placed.
OpTimer::Work OpTimer::expert_work(const RunExperts& op, int64_t held, int64_t holders,
                                   const KernelRate& rate, ExpertMemo& last) const {
  const Layout& layout = timeline_.plan.layout;
  const Timeline::Round& round = timeline_.round;
  const FfnShape& shape = op.weights->shape();
  const bool is_placed = (layout.moves_experts || !layout.placements.empty()) &&
                         round.experts == timeline_.plan.model.moe->experts;
  const int64_t slots = is_placed ? layout.all_slots() : round.experts;
  const int64_t ranks = ceil_div(slots, shape.count);
  const double skew = ranks > 1 ? std::min(1 / timeline_.balancedness, real(ranks)) : 1;
  const ExpertDraw draw{.tokens = std::max<int64_t>(std::llround(timeline_.tokens_routed()), 1),
                        .chance = std::min(skew * real(round.top_k) / real(slots), 1.0),
                        .slots = held,
                        .ranks = ranks * holders};
  if (draw != last.draw || shape != last.shape) {
    const auto work = [&](double rows) { return work_of(gemm_of(shape, rows, op.out.type), rate); };
    last = {draw,
            shape,
            {draw.on_busiest_rank([&](double rows) { return work(rows).seconds; }),
             draw.on_busiest_rank([&](double rows) { return work(rows).bytes; })}};
  }
  return last.work;
}

// Offloaded experts take their time beside the GPU's, so only what they take longer counts.
void OpTimer::run(const RunExperts& op) {
  const FfnShape& shape = op.weights->shape();
  const ExpertSplit& split = timeline_.plan.split;
  const double tokens =
      timeline_.round.is_dispatched ? timeline_.tokens_routed() : real(op.slots.shape[0]);
  const bool streams = split.stream_tokens > 0 && tokens >= real(split.stream_tokens);
  const int64_t on_gpu = split.applies_to(shape) && !streams ? split.resident : shape.count;
  const KernelRate& rate = gemm_rate(shape.format);
  const double started = timeline_.spent.seconds();
  if (on_gpu > 0)
    spend(Part::kExperts, 2 * rate.latency_seconds, expert_work(op, on_gpu, 1, rate, gpu_experts_));
  if (!split.applies_to(shape)) return;
  const double hidden = timeline_.spent.seconds() - started;
  if (streams) {
    const double bytes =
        real(split.offloaded()) * work_of(gemm_of(shape, 0, op.out.type), rate).bytes;
    return timeline_.spent.add(Part::kExperts, Bound::kLinks,
                               std::max(bytes / kBusBytesASecond - hidden, 0.0));
  }
  SHOAL_CHECK(rates_.host != nullptr);
  const Rates& host = *rates_.host;
  const KernelRate& host_rate = kernel_of(host, gemm_kernel(shape.format));
  const Work work = expert_work(op, ceil_div(split.offloaded(), split.pools), split.pools,
                                host_rate, host_experts_);
  const double reading = work.bytes / host.memory_bytes_a_second;
  const double seconds = 2 * host_rate.latency_seconds + std::max(work.seconds, reading);
  timeline_.spent.add(Part::kExperts, bound_of(work.seconds, reading),
                      std::max(seconds - hidden, 0.0));
  const Timeline::Round& round = timeline_.round;
  const double rows = tokens * (1 + real(round.top_k * split.offloaded()) / real(round.experts));
  timeline_.spent.add(Part::kExperts, Bound::kLaunches, 3 * rates_.row_ops.latency_seconds);
  timeline_.spent.add(Part::kExperts, Bound::kLinks,
                      rows * real(shape.hidden) * sizeof(float) / kBusBytesASecond);
}

void OpTimer::run(const Combine& op) {
  row_op(real(op.slots.shape[1] + 1) * bytes_of(op.out) + bytes_of(op.shared));
}

// Attention

// All of a sequence's tokens and a KV head's query heads share each key.
template <class Op>
void OpTimer::attend_to_all(const Op& op, AttentionKind kind, int64_t kv_heads) {
  const KernelRate& rate = attention_rate(kind, op.cache);
  const double values = real(kv_heads * (op.query.shape[2] + op.out.shape[2]));
  Work work{.bytes = bytes_of(op.query, op.out)};
  for_each_run(op.sequences, [&](double count, const Sequence& sequence) {
    const double rows = real(sequence.tokens * op.query.shape[1]) / real(kv_heads);
    work.seconds += count * mean_causal_keys(sequence.tokens, sequence.length) * values *
                    rate.seconds_a_value(rows);
    work.bytes += count * sequence.length * entry_bytes(op.cache);
  });
  spend(Part::kAttention, rate.latency_seconds, work);
}

// Only a token's own heads share its keys.
template <class Op, class Keys>
void OpTimer::attend_to_some(const Op& op, const KvLayer& cache, const Keys& keys_at) {
  const KernelRate& rate = attention_rate(AttentionKind::kSparse, cache);
  const double a_key =
      real(op.query.shape[2] + op.out.shape[2]) * rate.seconds_a_value(real(op.query.shape[1]));
  Work work{.bytes = bytes_of(op.query, op.out)};
  for_each_run(op.sequences, [&](double count, const Sequence& sequence) {
    const double keys = sequence.tokens * mean_keys(sequence, keys_at);
    work.seconds += count * keys * a_key;
    work.bytes += count * std::min<double>(keys, sequence.length) * entry_bytes(cache);
  });
  spend(Part::kAttention, rate.latency_seconds, work);
}

void OpTimer::run(const MlaDecode& op) {
  if (op.selected.data == nullptr) return attend_to_all(op, AttentionKind::kLatent, 1);
  attend_to_some(op, op.cache, [&](int64_t position) { return op.selected_keys(position); });
}

void OpTimer::run(const GqaAttention& op) {
  const int64_t width = op.query.shape[2];
  attend_to_all(op, width <= kNarrowHead ? AttentionKind::kNarrow : AttentionKind::kGrouped,
                kv_heads_of(op.cache, width));
}

void OpTimer::run(const WindowAttention& op) {
  attend_to_some(op, op.window, [&](int64_t position) {
    return std::min(position + 1, op.window_tokens) + op.pooled_entries(position);
  });
}

// Each chunk expands every key so far.
void OpTimer::run(const MlaPrefill& op) {
  const MlaUpShape& up = op.weights->shape();
  const auto [tokens, heads, width] = op.query.shape;
  const double values = real(heads * (width + up.value));
  const double expanded_bytes = real(op.length) * values * sizeof(BF16);
  const int64_t expanded = heads * (up.nope + up.value);
  gemm(Part::kAttention, {up.format, expanded * up.latent, real(op.length), up.latent + expanded,
                          entry_bytes(op.cache) + values * sizeof(BF16)});
  const KernelRate& rate = attention_rate(AttentionKind::kGrouped, {});
  spend(Part::kAttention, rate.latency_seconds,
        {mean_causal_keys(tokens, op.length) * values * rate.seconds_a_value(real(tokens)),
         expanded_bytes + bytes_of(op.query, op.out)});
}

// A token that keeps all of its keys scores none.
void OpTimer::run(const IndexSelect& op) {
  const Shortlist& list = op.shortlist;
  const bool is_narrowed = list.blocks.data != nullptr && !list.is_made;
  const int64_t most = is_narrowed ? list.blocks.shape[1] * list.block_keys : INT64_MAX;
  const auto keys_at = [&](int64_t position) {
    const int64_t keys = (position + 1) / op.ratio;
    return keys > op.selected.shape[1] ? std::min(keys, most) : 0;
  };
  const KernelRate& rate = kernel(kIndexKernel);
  const int64_t heads = op.query_codes.shape[1];
  Work work{.bytes = bytes_of(op.query_codes, op.selected)};
  for_each_run(op.sequences, [&](double count, const Sequence& sequence) {
    const double keys = count * mean_keys(sequence, keys_at);
    work.seconds +=
        keys * real(op.query_codes.shape[2]) * rate.seconds_a_value(real(sequence.tokens * heads));
    work.bytes += keys * entry_bytes(op.cache.keys);
  });
  spend(Part::kAttention, rate.latency_seconds, work);
}

// A token meets the state three times. A sequence reads it and on average half a block of the log,
// and writes it once a block.
void OpTimer::run(const DeltaRule& op) {
  const KernelRate& rate = kernel(kDeltaKernel);
  const double state = real(op.slots.stride[0]);
  const double logged = real(op.logs.shape[2] * kStateBlock) / 2;
  Work work{.bytes = bytes_of(op.query, op.key, op.value, op.out)};
  for_each_run(op.sequences, [&](double count, const Sequence& sequence) {
    const double written = std::min(sequence.tokens / real(kStateBlock), 1.0);
    work.seconds += count * 3 * state * rate.seconds_a_value(sequence.tokens);
    work.bytes += count * ((1 + written) * state + logged) * sizeof(float);
  });
  spend(Part::kAttention, rate.latency_seconds, work);
}

// The rest treat each row on its own.

void OpTimer::run(const MixStreams& op) {
  const int64_t width = op.residual.shape[1];
  gemm(Part::kRowOps, {WeightFormat::kBF16, op.next.weight.elements(), real(op.residual.shape[0]),
                       width, real(width) * sizeof(float)});
  row_op(bytes_of(op.residual, op.residual, op.delta, op.apart, op.out));
}

void OpTimer::run(const MixSnapshots& op) {
  row_op(real(op.count + 2) * bytes_of(op.residual) + bytes_of(op.delta, op.apart, op.out));
}

void OpTimer::run(const Embed& op) { row_op(bytes_of(op.residual, op.residual)); }
void OpTimer::run(const AddNorm& op) {
  row_op(bytes_of(op.residual, op.residual, op.delta, op.out));
}
void OpTimer::run(const RmsNorm& op) { row_op(bytes_of(op.values, op.values)); }
void OpTimer::run(const Gate& op) { row_op(bytes_of(op.values, op.values, op.gates)); }
// As for rows with no adapter.
void OpTimer::run(const AddLowRank& op) {
  row_op(real(op.out.shape[0] * int64_t{sizeof(int32_t)}));
}
void OpTimer::run(const GatherRows& op) { row_op(bytes_of(op.out, op.out)); }
void OpTimer::run(const MergeRows& op) { row_op(bytes_of(op.in, op.out)); }
void OpTimer::run(const MlaStore& op) { row_op(bytes_of(op.query, op.compressed, op.compressed)); }
void OpTimer::run(const QkSquares& op) { row_op(bytes_of(op.query, op.key)); }
void OpTimer::run(const QkNorm& op) { row_op(2 * bytes_of(op.query, op.key)); }
void OpTimer::run(const GqaStore& op) { row_op(2 * bytes_of(op.query, op.key, op.value)); }
void OpTimer::run(const WindowStore& op) { row_op(2 * bytes_of(op.query, op.key)); }
void OpTimer::run(const PoolKeys& op) { row_op(2 * bytes_of(op.values, op.gates)); }
void OpTimer::run(const IndexStore& op) { row_op(bytes_of(op.query, op.key, op.query_codes)); }
void OpTimer::run(const ShortConv& op) { row_op(kConvTaps * bytes_of(op.in) + bytes_of(op.out)); }
void OpTimer::run(const LookUpNgrams& op) { row_op(bytes_of(op.out, op.out)); }
void OpTimer::run(const AddNgrams& op) {
  row_op(bytes_of(op.residual, op.residual, op.keys, op.value));
}
void OpTimer::run(const Sample& op) { row_op(bytes_of(op.logits, op.logits)); }
void OpTimer::run(const Logprobs& op) { row_op(bytes_of(op.logits, op.logits)); }
void OpTimer::run(const AcceptDrafts& op) { row_op(bytes_of(op.rows)); }
void OpTimer::run(const WidenLogits& op) { row_op(bytes_of(op.in, op.out)); }

void OpTimer::run(const SumParts& op) { row_op(bytes_of(op.parts, op.out)); }
void OpTimer::run(const JoinColumns& op) { row_op(bytes_of(op.parts, op.out)); }
void OpTimer::run(const PackMessages& op) { row_op(bytes_of(op.in, op.in)); }
void OpTimer::run(const RelayMessages& op) { row_op(bytes_of(op.in, op.out)); }
void OpTimer::run(const OpenMessages& op) { row_op(bytes_of(op.slots)); }
void OpTimer::run(const CountSlots& op) { row_op(bytes_of(op.slots)); }
void OpTimer::run(const StoreExperts& op) { row_op(2 * bytes_of(op.experts)); }

}  // namespace shoal::speed
