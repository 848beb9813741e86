#include "model/plan/pipeline_plan.h"

#include "model/plan/size_host_tier.h"

namespace shoal {
namespace {

using Plans = std::vector<MemoryPlan>;

int64_t least_of(const Plans& plans, const auto& count) {
  return std::invoke(count, std::ranges::min(plans, {}, count));
}

// Of the stages that have any.
int64_t least_checkpoints(const Plans& plans) {
  std::optional<int64_t> least;
  for (const MemoryPlan& plan : plans) {
    if (plan.checkpoint_bytes > 0) least = std::min(least.value_or(INT64_MAX), plan.checkpoints);
  }
  return least.value_or(0);
}

// A size in bytes gives the stages different numbers of pages, so the least becomes a ratio.
void size_host_tiers(Plans& plans, PlanOptions options, const Hardware& hardware) {
  Plans alone = plans;
  for (MemoryPlan& plan : alone) size_host_tier(plan, options, hardware);
  if (options.tiers.host_gb > 0) {
    const int64_t pages =
        least_of(alone, [](const MemoryPlan& plan) { return plan.host_tier.pages; });
    options.tiers.host_gb = 0;
    options.tiers.host_ratio = static_cast<double>(pages) / static_cast<double>(plans[0].kv_pages);
  }
  const int64_t step_pages =
      least_of(alone, [](const MemoryPlan& plan) { return plan.host_tier.step_pages; });
  for (MemoryPlan& plan : plans) {
    size_host_tier(plan, options, hardware);
    plan.host_tier.step_pages = step_pages;
  }
}

}  // namespace

MemoryPlan plan_pipeline(const ModelConfig& model, const PlanOptions& options,
                         const Hardware& hardware, const Sizing& sizing) {
  PlanOptions agreed = options;
  const auto plan_each = [&] {
    Plans plans;
    for (agreed.stage = 0; agreed.stage < options.layout.pp; ++*agreed.stage)
      plans.push_back(plan_stage(model, agreed, hardware, sizing));
    return plans;
  };
  Plans plans = plan_each();
  if (options.offload.is_wanted() && !options.offload.resident) {
    agreed.offload.resident = least_of(plans, &MemoryPlan::resident_experts);
    plans = plan_each();
  }
  if (plans[0].limits.recurrent && !options.slots) {
    agreed.slots = least_of(plans, &MemoryPlan::slots);
    plans = plan_each();
  }
  const MemoryPlan tightest = std::ranges::min(plans, {}, &MemoryPlan::kv_pages);
  agreed.max_total_tokens = tightest.kv_tokens();
  agreed.window_pages = least_of(plans, &MemoryPlan::window_pages);
  agreed.checkpoints = least_checkpoints(plans);
  plans = plan_each();
  for (MemoryPlan& plan : plans) plan.warnings = tightest.warnings;
  size_host_tiers(plans, options, hardware);
  if (options.stage) return plans.at(*options.stage);
  return std::ranges::max(plans, {}, [](const MemoryPlan& plan) { return plan.bytes.total(); });
}

}  // namespace shoal
