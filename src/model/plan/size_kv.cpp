#include "model/plan/size_kv.h"

#include <cmath>

#include "base/units.h"
#include "model/plan/buffers.h"
#include "model/plan/reserve.h"
#include "model/plan/size_states.h"

namespace shoal {
namespace {

constexpr int64_t kCpuKvContexts = 4;
constexpr int64_t kUsualCachePools = 3;  // Room is left to align at least this many.
constexpr int64_t kMaxKvPages = INT32_MAX - 1;
// By default, window pages take at most this share of the caches' memory,
constexpr double kMostWindowShare = 0.25;
// and are enough for every running request, and for this many cached prefixes for each.
constexpr int64_t kCachedWindows = 4;

// Memory for the caches, and what a full page costs of it.
struct KvBudget {
  int64_t bytes = 0;
  int64_t page_bytes = 0;
};

int64_t page_cap(const MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware) {
  const int64_t page_size = plan.limits.page_size;
  if (!options.max_total_tokens) {
    return hardware.gpu ? kMaxKvPages
                        : kCpuKvContexts * ceil_div(plan.limits.context_length, page_size);
  }
  if (*options.max_total_tokens < page_size) {
    throw invalid(
        fmt::format("--max-total-tokens {} is less than one page", *options.max_total_tokens),
        fmt::format(
            "use {} or more{}", page_size,
            page_size > cache_needs(plan.model).page_multiple ? ", or lower --page-size" : ""));
  }
  return std::min(*options.max_total_tokens / page_size, +kMaxKvPages);
}

// A stage may have no windowed layer.
int64_t window_price(const MemoryPlan& plan) {
  return std::max<int64_t>(plan.window_page_bytes, 1);
}

// Each lies beside a full page, so there is no use for more than `full_pages`.
int64_t window_pages_for(const MemoryPlan& plan, const PlanOptions& options, const KvBudget& budget,
                         int64_t full_pages) {
  const StepLimits& limits = plan.limits;
  const auto bytes = static_cast<double>(budget.bytes);
  const auto each = static_cast<double>(window_price(plan));
  if (const auto ratio = options.window_ratio) {
    const double fitting = bytes / (static_cast<double>(budget.page_bytes) + *ratio * each);
    return static_cast<int64_t>(*ratio * std::min(fitting, static_cast<double>(full_pages)));
  }
  const int64_t cached = kCachedWindows * ceil_div(limits.window_tokens, limits.page_size);
  const int64_t wanted = limits.requests * (limits.least_window_pages() + cached) +
                         2 * ceil_div(limits.prefill_tokens, limits.page_size);
  return std::min({wanted, full_pages, static_cast<int64_t>(kMostWindowShare * bytes / each)});
}

std::vector<CachePool> pools_of(const MemoryPlan& plan, std::span<const Layer> layers,
                                const Sizing& sizing) {
  return declare_caches(plan, layers, sizing, [](int64_t) { return nullptr; }).pools;
}

int64_t page_bytes(const MemoryPlan& plan, const CachePool& pool) {
  return pool.allocated_layers * pool.array.entries(plan.limits.page_size) * pool.array.width *
         size_of(pool.array.type);
}

int64_t page_bytes(const MemoryPlan& plan, std::span<const CachePool> pools, PageKind kind) {
  int64_t bytes = 0;
  for (const CachePool& pool : pools) bytes += pool.array.kind == kind ? page_bytes(plan, pool) : 0;
  return bytes;
}

// What the pools of these two kinds allocate.
int64_t allocated_bytes(const MemoryPlan& plan, std::span<const CachePool> pools, PageKind one,
                        PageKind other) {
  int64_t bytes = 0;
  for (const CachePool& pool : pools) {
    if (const PageKind kind = pool.array.kind; kind == one || kind == other)
      bytes += aligned((pages_of_kind(plan, kind) + 1) * page_bytes(plan, pool));
  }
  return bytes;
}

int64_t static_cap(const MemoryPlan& plan, double fraction) {
  return static_cast<int64_t>(fraction * static_cast<double>(plan.rank_memory_bytes));
}

DoesNotFit too_large(const MemoryPlan& plan, const Hardware& hardware) {
  const RankBytes& bytes = plan.bytes;
  const int64_t memory = plan.rank_memory_bytes;
  const int64_t graphs = hardware.gpu ? graph_bytes(plan) : 0;
  const bool may_offload = hardware.gpu && plan.model.moe && !plan.split.offloads();
  const bool may_round = !has_short_groups(plan.model.quantization.main_format());
  std::string remedy = fmt::format(
      "use {}, {}{}or a smaller model", hardware.gpu ? "more or larger GPUs" : "more memory",
      may_offload ? "--offload-experts, " : "", may_round ? "--quantization int4, " : "");
  if (bytes.weights + bytes.reserve - graphs < memory) {
    remedy =
        fmt::format("lower {}--chunked-prefill-size, --max-running-requests or --context-length",
                    graphs > 0 ? "--cuda-graph-max-bs, " : "");
    if (bytes.adapters > 0)
      remedy +=
          ", or ask for less with --max-loras-per-batch, --max-lora-rank or --lora-target-modules";
  }
  return {
      ErrorKind::kInvalid,
      fmt::format(
          "the model does not fit: each of {} {}{} has {}, and needs {} before any KV "
          "(weights {}, {}{}workspaces {}, exchange buffers {}, reserve {})",
          plan.layout.world_size() / plan.layout.stages, hardware.gpu ? "GPUs" : "CPU ranks",
          plan.layout.stages > 1 ? fmt::format(" of stage {}", plan.layout.stage) : "",
          format_bytes(memory), format_bytes(bytes.total()), format_bytes(bytes.weights),
          bytes.adapters > 0 ? fmt::format("adapters {}, ", format_bytes(bytes.adapters)) : "",
          bytes.state > 0 ? fmt::format("recurrent state {}, ", format_bytes(bytes.state)) : "",
          format_bytes(bytes.workspace), format_bytes(bytes.exchange), format_bytes(bytes.reserve)),
      remedy};
}

}  // namespace

void price_caches(MemoryPlan& plan, std::span<const Layer> layers, const Sizing& sizing) {
  const std::vector<CachePool> pools = pools_of(plan, layers, sizing);
  plan.kv_page_bytes = page_bytes(plan, pools, PageKind::kFull);
  plan.kv_bytes_per_token = plan.kv_page_bytes / plan.limits.page_size;
  plan.window_page_bytes = page_bytes(plan, pools, PageKind::kWindow);
  plan.slot_bytes = page_bytes(plan, pools, PageKind::kSlot);
  plan.checkpoint_bytes = page_bytes(plan, pools, PageKind::kCheckpoint);
}

int64_t cache_room(const MemoryPlan& plan, const PlanOptions& options) {
  return std::min(plan.rank_memory_bytes - plan.bytes.total(),
                  static_cap(plan, options.mem_fraction_static.value_or(1)) - plan.bytes.weights);
}

void size_kv(MemoryPlan& plan, std::span<const Layer> layers, const PlanOptions& options,
             const Hardware& hardware, const Sizing& sizing) {
  const int64_t page_size = plan.limits.page_size;
  // Each checkpoint lies beside a full page, so there is no use for more.
  plan.checkpoints = options.checkpoints.value_or(
      std::min(count_checkpoints(plan, options, hardware, cache_room(plan, options)),
               page_cap(plan, options, hardware)));
  const std::vector<CachePool> pools = pools_of(plan, layers, sizing);
  const int64_t kv_page = page_bytes(plan, pools, PageKind::kFull);

  RankBytes& bytes = plan.bytes;
  bytes.state = allocated_bytes(plan, pools, PageKind::kSlot, PageKind::kCheckpoint);
  const int64_t padding = std::max(std::ssize(pools), kUsualCachePools) * kAllocationAlignment;
  const int64_t token_page = page_size * int64_t{sizeof(TokenId)};
  const int64_t memory = plan.rank_memory_bytes;
  // Each kind has a reserved page besides.
  const auto full_pages = [&](const KvBudget& budget) {
    return (budget.bytes - (plan.window_pages + 1) * plan.window_page_bytes) / budget.page_bytes -
           1;
  };
  plan.window_pages = plan.limits.least_window_pages();
  std::vector<KvBudget> budgets{
      {memory - bytes.total() - padding - kAllocationAlignment, kv_page + token_page}};
  if (full_pages(budgets[0]) < 1) throw too_large(plan, hardware);
  if (const auto fraction = options.mem_fraction_static) {
    const auto cap = static_cap(plan, *fraction);
    budgets.push_back({cap - bytes.weights - bytes.state - padding, std::max<int64_t>(kv_page, 1)});
    if (full_pages(budgets[1]) < 1) {
      const int64_t least = bytes.weights + bytes.state + 3 * kv_page +
                            (plan.window_pages + 1) * plan.window_page_bytes;
      throw invalid(
          fmt::format("--mem-fraction-static {} allows {} for weights and KV, and the weights "
                      "alone take {}",
                      *fraction, format_bytes(cap), format_bytes(bytes.weights)),
          fmt::format(
              "use {:.2f} or more, or drop the flag",
              std::ceil(static_cast<double>(least) / static_cast<double>(memory) * 100) / 100));
    }
  }

  plan.kv_pages = page_cap(plan, options, hardware);
  if (plan.window_pages > 0) {
    int64_t wanted = kMaxKvPages;
    for (const KvBudget& budget : budgets) {
      const int64_t most = (budget.bytes - 2 * budget.page_bytes) / window_price(plan) - 1;
      wanted = std::min({wanted, most, window_pages_for(plan, options, budget, plan.kv_pages)});
    }
    plan.window_pages = std::max(plan.window_pages, options.window_pages.value_or(wanted));
  }
  for (const KvBudget& budget : budgets)
    plan.kv_pages = std::min(plan.kv_pages, full_pages(budget));
  bytes.kv = allocated_bytes(plan, pools, PageKind::kFull, PageKind::kWindow);
  bytes.workspace += aligned((plan.kv_pages + 1) * token_page);
}

int64_t requests_that_fit(const MemoryPlan& plan, int64_t length) {
  if (length > plan.longest_request()) return 0;
  return std::min({plan.limits.requests, plan.windowed_requests(),
                   plan.kv_pages / ceil_div(length, plan.limits.page_size)});
}

}  // namespace shoal
