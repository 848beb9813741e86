#include "cli/rank.h"

#include <spdlog/logger.h>

#include <utility>

#include "base/units.h"
#include "cli/plan_report.h"

namespace shoal {
namespace {

BackEnd back_end_of(const Invocation& call, int64_t number) {
  const LayoutOptions& layout = call.options.plan.layout;
  const int64_t node_ranks = layout.world_size() / layout.nodes;
  const bool one_device = call.options.cluster.in_process;
  DeviceOptions device = call.options.device;
  if (!one_device) device.first_gpu += static_cast<int>(number % node_ranks) * device.gpu_step;
  BackEnd back_end = local_back_end(device, node_ranks, call.log);
  if (one_device && back_end.hardware.gpu) back_end.hardware.memory_bytes /= node_ranks;
  return back_end;
}

Plan plan_to_serve(const PlanOptions& options, const ModelConfig& model, const BackEnd& back_end,
                   int64_t number) {
  Plan plan = make_plan(model, options, back_end.hardware, *back_end.sizing);
  back_end.sizing->check_supported(plan.workload);
  plan.layout.rank = number % plan.layout.ranks;
  return plan;
}

}  // namespace

Rank::Rank(const Invocation& call, const ModelConfig& model, int64_t number)
    : call_(call),
      back_end_(back_end_of(call, number)),
      plan_(plan_to_serve(call.options.plan, model, back_end_, number)) {
  if (number == 0) {
    for (const auto& [label, value] : describe_layout(plan_)) call.log.info("{}: {}", label, value);
    call.log.info("memory: {}", memory_summary(plan_));
    for (const std::string& warning : plan_.warnings) call.log.warn("{}", warning);
  }
  device_ = back_end_.open();
  if (number == 0) call.log.info("device: {}", device_->description());
}

void Rank::limit_kv_pages(int64_t pages) {
  if (pages == plan_.kv_pages) return;
  PlanOptions options = call_.options.plan;
  options.max_total_tokens = pages * plan_.limits.page_size;
  const ModelConfig model = plan_.model;
  plan_ = plan_to_serve(options, model, back_end_, plan_.layout.rank);
}

std::unique_ptr<Fabric> Rank::connect(Bootstrap& bootstrap) {
  return back_end_.connect(*device_, bootstrap, plan_.layout.attention_tp);
}

Executor& Rank::load(TensorSource& source, std::unique_ptr<Fabric> fabric, const ShowPhase& phase,
                     const std::function<void()>& loaded) {
  fabric_ = std::move(fabric);
  bool warming_up = false;
  return runner_.emplace(plan_, *device_, fabric_.get(), source, [&](int64_t bytes) {
    if (bytes < plan_.bytes.weights) {
      phase(fmt::format("loading weights: {} of {}", format_bytes(bytes),
                        format_bytes(plan_.bytes.weights)));
    } else if (!std::exchange(warming_up, true)) {
      loaded();
      phase("warming up");
    }
  });
}

std::unique_ptr<TensorSource> open_weights(const ModelOptions& options, const ModelFiles& files) {
  return options.load_format == "dummy" ? dummy_source() : checkpoint_source(files.model_folder());
}

}  // namespace shoal
