#include "model/plan/size_host_tier.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/units.h"
#include "model/plan/buffers.h"

namespace shoal {
namespace {

constexpr double kGigabyte = 1e9;  // As in SGLang's --hicache-size.
// A step loads this much, or a chunk's pages if those are more. It takes far less time than a
// chunk.
constexpr int64_t kStepCopyBytes = 256 * kMiB;
constexpr int64_t kRelayBytes = 32 * kMiB;  // Enough to make an exchange's latency small.
constexpr int64_t kMostRelayPages = 256;

// Whether every rank of the attention group has this pool, with the same entries. It must give the
// same on each of them.
bool is_same_on_all_ranks(const CachePool& pool) {
  return pool.array.parts.empty() && !pool.is_split;
}

// On each rank.
int64_t tier_bytes(const MemoryPlan& plan, int64_t pages, int64_t window_pages,
                   int64_t checkpoints) {
  const auto bytes = [&](PageKind kind, int64_t count) {
    return ceil_div(count, host_sharers(plan, kind)) * host_page_bytes(plan, kind);
  };
  return bytes(PageKind::kFull, pages) + bytes(PageKind::kWindow, window_pages) +
         bytes(PageKind::kCheckpoint, checkpoints);
}

// What one rank has left of its node's memory.
int64_t room_for_tier(const MemoryPlan& plan, const PlanOptions& options,
                      const Hardware& hardware) {
  if (!hardware.gpu) return plan.rank_memory_bytes - plan.bytes.total();
  const int64_t node = hardware.host.memory_bytes - plan.model.ngram_table_bytes();
  return std::max<int64_t>(node / options.layout.node_ranks() - plan.host.total(), 0);
}

void size_disk_tier(MemoryPlan& plan, const PlanOptions& options) {
  const TierOptions& asked = options.tiers;
  if (options.role == Role::kDecode) {
    plan.warnings.emplace_back(
        "--hicache-storage-backend has no effect: a decode server takes what it lacks from the "
        "prefill server");
    return;
  }
  plan.host_tier.disk_bytes = static_cast<int64_t>(asked.disk_gb * kGigabyte);
  if (plan.host_tier.disk_bytes > host_page_bytes(plan, PageKind::kFull)) return;
  throw invalid(fmt::format("--hicache-storage-size {} gives the disk tier less than one page",
                            asked.disk_gb),
                "raise it, or drop --hicache-storage-backend");
}

}  // namespace

// Ranks share only within a node, whose links are fast and whose disk may be its own.
void price_host_tier(MemoryPlan& plan, std::span<const Layer> layers, const PlanOptions& options,
                     const Sizing& sizing) {
  if (!options.tiers.host || !options.caches_prefixes()) return;
  const KvPools kv = declare_caches(plan, layers, sizing, [](int64_t) { return nullptr; });
  const int64_t page_size = plan.limits.page_size;
  const int64_t ranks = plan.layout.attention_tp;
  const int64_t neighbours = std::gcd(ranks, options.layout.node_ranks());
  HostTierPlan& tier = plan.host_tier;
  int64_t largest = 0;
  for (const PageKind kind : {PageKind::kFull, PageKind::kWindow, PageKind::kCheckpoint}) {
    int64_t bytes = kind == PageKind::kFull ? page_size * int64_t{sizeof(TokenId)} : 0;
    bool is_shared = neighbours > 1;
    for (const CachePool& pool : kv.pools) {
      if (pool.array.kind != kind) continue;
      const int64_t kept_layers = pool.allocated_layers - (pool.is_split ? 1 : 0);
      bytes +=
          kept_layers * pool.array.entries(page_size) * pool.array.width * size_of(pool.array.type);
      is_shared &= is_same_on_all_ranks(pool);
    }
    tier.page_bytes.at(static_cast<size_t>(kind)) = bytes;
    if (!is_shared || bytes == 0) continue;
    tier.sharers.at(static_cast<size_t>(kind)) = neighbours;
    largest = std::max(largest, bytes);
  }
  if (ranks == 1) return;
  if (largest > 0)
    tier.relay_pages = std::clamp<int64_t>(kRelayBytes / largest, 1, kMostRelayPages);
  tier.relay_bytes = aligned(std::max(tier.relay_pages * largest, ranks));
  plan.bytes.workspace += tier.relay_bytes;
}

void size_host_tier(MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware) {
  const TierOptions& asked = options.tiers;
  if (!asked.host) return;
  if (!options.caches_prefixes()) {
    plan.warnings.push_back(
        fmt::format("--enable-hierarchical-cache has no effect: there is no prefix cache {}",
                    options.prefix_cache
                        ? "on a decode server without --disaggregation-decode-enable-radix-cache"
                        : "with --disable-radix-cache"));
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
  if (asked.disk) size_disk_tier(plan, options);
  if (tier.pages <= plan.kv_pages && tier.disk_bytes == 0) {
    plan.warnings.push_back(
        fmt::format("the host tier holds {} tokens and the device {}, so it will seldom have what "
                    "the device lacks; use more than {}",
                    tier.pages * plan.limits.page_size, plan.kv_tokens(), flag));
  }
}

}  // namespace shoal
