#include "compute/ops/expert_split.h"

#include "compute/ops/offload_ops.h"

namespace shoal {
namespace {

// Copies run this many batches ahead, which carries them through the next layer's attention.
constexpr int64_t kStreamStages = 8;
constexpr int64_t kSwapStages = 2;

}  // namespace

bool is_convertible(const FfnShape& shape) {
  if (!shape.up_format && !shape.down_format)
    return has_scales(shape.format) || has_codes_of(shape.format, DType::kBF16);
  return std::ranges::all_of(kFfnParts,
                             [&](FfnPart part) { return has_short_groups(shape.format_of(part)); });
}

std::array<int64_t, 4> SplitSizing::Buffers::mailbox_bytes() const {
  std::array<int64_t, 4> sizes{sizeof(Mailbox::Notes), 4 * choices, 4 * in_rows * hidden,
                               4 * choices * hidden};
  for (int64_t& bytes : sizes) bytes = round_up(bytes, kAllocationAlignment);
  return sizes;
}

void SplitSizing::check_supported(const Workload& workload) const {
  gpu_.check_supported(workload);
  host_.check_supported(pool_workload(workload, 0));
}

int64_t SplitSizing::packed_bytes(const FfnShape& shape) const {
  if (!split_.applies_to(shape)) return gpu_.packed_bytes(shape);
  return split_.resident > 0 ? gpu_.packed_bytes(with_count(shape, split_.resident)) : 0;
}

// The GPU's scratch for all of a layer's slots serves any fewer.
int64_t SplitSizing::scratch_bytes(const Workload& workload) const {
  const Buffers more = buffers(workload);
  int64_t bytes =
      gpu_.scratch_bytes(workload) + Mailbox::kStateBytes + more.stages * more.stage_bytes;
  for (const FfnShape& batch : more.batches) bytes += gpu_.packed_bytes(batch);
  return bytes;
}

int64_t SplitSizing::host_scratch_bytes(const Workload& workload) const {
  int64_t bytes = 0;
  for (const int64_t part : buffers(workload).mailbox_bytes()) bytes += part;
  for (int64_t pool = 0; pool < split_.pools; ++pool)
    bytes += host_.scratch_bytes(pool_workload(workload, pool));
  return bytes;
}

int64_t SplitSizing::host_bytes_each(const FfnShape& shape) const {
  return host_.packed_bytes(with_count(shape, 1));
}

SplitSizing::Buffers SplitSizing::buffers(const Workload& workload) const {
  const bool streams = split_.stream_tokens > 0;
  Buffers most{.stages = streams ? kStreamStages : split_.swaps_per_step > 0 ? kSwapStages : 0};
  for (const MoeWorkload& moe : workload.moe) {
    if (!split_.applies_to(moe.experts)) continue;
    const int64_t tokens = std::min(moe.max_tokens, split_.round_tokens);
    most.choices = std::max(most.choices, tokens * moe.top_k);
    // Each dispatched choice has a row of its own.
    most.in_rows = std::max(most.in_rows, moe.dispatched_rows > 0 ? most.choices : tokens);
    most.hidden = std::max(most.hidden, moe.experts.hidden);
    const FfnShape batch = streams ? batch_of(moe.experts) : with_count(moe.experts, 1);
    most.stage_bytes = std::max(most.stage_bytes, host_.packed_bytes(batch));
    if (streams) add_call(most.batches, batch);
  }
  return most;
}

FfnShape SplitSizing::batch_of(const FfnShape& shape) const {
  return with_count(shape, std::clamp<int64_t>(split_.batch_bytes / host_bytes_each(shape), 1,
                                               split_.offloaded()));
}

Workload SplitSizing::pool_workload(const Workload& workload, int64_t pool) const {
  Workload own{.deterministic = workload.deterministic};
  for (MoeWorkload moe : workload.moe) {
    if (!split_.applies_to(moe.experts)) continue;
    moe.experts.count = split_.pool_slots(pool).count;
    moe.max_tokens = std::min(moe.max_tokens, split_.round_tokens);
    if (moe.dispatched_rows > 0) moe.dispatched_rows = moe.max_tokens * moe.top_k;
    own.max_tokens = std::max(own.max_tokens, moe.max_tokens);
    own.hidden = std::max(own.hidden, moe.experts.hidden);
    own.moe.push_back(moe);
  }
  return own;
}

}  // namespace shoal
