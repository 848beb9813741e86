#include "model/plan/size_host_tier.h"

#include <cmath>

#include "base/units.h"

namespace shoal {
namespace {

constexpr double kGigabyte = 1e9;  // As in SGLang's --hicache-size.
// A step loads this much, or a chunk's pages if those are more. It takes far less time than a
// chunk.
constexpr int64_t kStepCopyBytes = 256 * kMiB;

int64_t tier_bytes(const MemoryPlan& plan, int64_t pages, int64_t window_pages,
                   int64_t checkpoints) {
  return pages * host_page_bytes(plan, PageKind::kFull) + window_pages * plan.window_page_bytes +
         checkpoints * plan.checkpoint_bytes;
}

// What one rank has left of its node's memory.
int64_t room_for_tier(const MemoryPlan& plan, const PlanOptions& options,
                      const Hardware& hardware) {
  if (!hardware.gpu) return plan.rank_memory_bytes - plan.bytes.total();
  const int64_t node = hardware.host.memory_bytes - plan.model.ngram_table_bytes();
  return std::max<int64_t>(node / options.layout.node_ranks() - plan.host.total(), 0);
}

void size_disk_tier(MemoryPlan& plan, const TierOptions& asked) {
  if (plan.layout.regroups && plan.layout.attention_tp > 1) {
    plan.warnings.emplace_back(
        "--hicache-storage-backend has no effect: attention groups of several ranks cannot use the "
        "disk tier if they regroup");
    return;
  }
  plan.host_tier.disk_bytes = static_cast<int64_t>(asked.disk_gb * kGigabyte);
  if (plan.host_tier.disk_bytes > host_page_bytes(plan, PageKind::kFull)) return;
  throw invalid(fmt::format("--hicache-storage-size {} gives the disk tier less than one page",
                            asked.disk_gb),
                "raise it, or drop --hicache-storage-backend");
}

}  // namespace

int64_t host_page_bytes(const MemoryPlan& plan, PageKind kind) {
  if (kind == PageKind::kWindow) return plan.window_page_bytes;
  if (kind == PageKind::kCheckpoint) return plan.checkpoint_bytes;
  return plan.kv_page_bytes + plan.limits.page_size * int64_t{sizeof(TokenId)};
}

void size_host_tier(MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware) {
  const TierOptions& asked = options.tiers;
  if (!asked.host) return;
  if (!options.caches_prefixes()) {
    plan.warnings.push_back(
        fmt::format("--enable-hierarchical-cache has no effect: there is no prefix cache {}",
                    options.prefix_cache ? "on a decode server" : "with --disable-radix-cache"));
    return;
  }
  const auto on_device =
      static_cast<double>(tier_bytes(plan, plan.kv_pages, plan.window_pages, plan.checkpoints));
  const bool is_sized = asked.host_gb > 0;
  const double ratio = is_sized ? asked.host_gb * kGigabyte / on_device : asked.host_ratio;
  const std::string flag = is_sized ? fmt::format("--hicache-size {}", asked.host_gb)
                                    : fmt::format("--hicache-ratio {}", asked.host_ratio);
  const auto scaled = [&](int64_t pages) {
    return static_cast<int64_t>(std::min(ratio * static_cast<double>(pages), INT32_MAX - 1.0));
  };
  HostTierPlan& tier = plan.host_tier;
  tier.pages = scaled(plan.kv_pages);
  tier.window_pages = scaled(plan.window_pages);
  tier.checkpoints = scaled(plan.checkpoints);
  tier.bytes = tier_bytes(plan, tier.pages, tier.window_pages, tier.checkpoints);
  tier.step_pages = std::max(kStepCopyBytes / host_page_bytes(plan, PageKind::kFull),
                             ceil_div(plan.limits.prefill_tokens, plan.limits.page_size));
  if (tier.pages == 0) {
    throw invalid(fmt::format("{} gives the host tier less than one page", flag),
                  "raise it, or drop --enable-hierarchical-cache");
  }
  if (const int64_t room = room_for_tier(plan, options, hardware); tier.bytes > room) {
    throw invalid(
        fmt::format("the host tier does not fit: {} takes {} for each rank, and each has {} of "
                    "host memory to spare",
                    flag, format_bytes(tier.bytes), format_bytes(room)),
        fmt::format("lower it{}, or drop --enable-hierarchical-cache",
                    hardware.gpu ? "" : " or --max-total-tokens"));
  }
  if (asked.disk) size_disk_tier(plan, asked);
  if (tier.pages <= plan.kv_pages && tier.disk_bytes == 0) {
    plan.warnings.push_back(
        fmt::format("the host tier holds {} tokens and the device {}, so it will seldom have what "
                    "the device lacks; use more than {}",
                    tier.pages * plan.limits.page_size, plan.kv_tokens(), flag));
  }
}

}  // namespace shoal
