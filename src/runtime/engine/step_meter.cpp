#include "runtime/engine/step_meter.h"

#include <spdlog/logger.h>

namespace shoal {
namespace {

constexpr std::chrono::seconds kLongestRun{10};

}  // namespace

StepMeter::StepMeter(spdlog::logger& log, std::string prefix, int64_t steps_per_line, int64_t pages)
    : log_(log), prefix_(std::move(prefix)), steps_per_line_(steps_per_line), pages_(pages) {}

void StepMeter::record(StepCounts counts, Clock::duration took, const SchedulerLoad& load) {
  counts_.computed += counts.computed;
  counts_.sampled += counts.sampled;
  busy_ += took;
  if (++steps_ < steps_per_line_ && busy_ < kLongestRun) return;

  std::string remarks;
  if (load.window_pages > 0) {
    remarks +=
        fmt::format(", window pages {}% used", 100 * load.held_window_pages / load.window_pages);
  }
  if (load.slots > 0)
    remarks += fmt::format(", state slots {}% used", 100 * load.held_slots / load.slots);
  if (const int64_t prompt_tokens = load.prompt_tokens - load_before_.prompt_tokens) {
    recent_.cache_hit_rate = static_cast<double>(load.cached_tokens - load_before_.cached_tokens) /
                             static_cast<double>(prompt_tokens);
    remarks += fmt::format(", {:.0f}% of prompt tokens cached", 100 * recent_.cache_hit_rate);
  }
  recent_.preemptions = load.preemptions - load_before_.preemptions;
  if (recent_.preemptions > 0) remarks += fmt::format(", {} preempted", recent_.preemptions);
  recent_.drafts = load.drafts - load_before_.drafts;
  if (recent_.drafts.checked > 0) {
    remarks += fmt::format(", accept length {:.2f}, accept rate {:.2f}",
                           recent_.drafts.tokens_per_step(), recent_.drafts.kept_share());
  }
  recent_.generated_per_second =
      static_cast<double>(counts_.sampled + recent_.drafts.kept) / busy_.count();
  log_.info(
      "{}{} running, {} waiting, KV {}% used, prefill {:.1f} tokens/s, decode {:.1f} tokens/s{}",
      prefix_, load.running, load.waiting, 100 * load.held_pages / pages_,
      static_cast<double>(counts_.computed - counts_.sampled) / busy_.count(),
      recent_.generated_per_second, remarks);
  load_before_ = load;
  steps_ = 0;
  counts_ = {};
  busy_ = {};
}

}  // namespace shoal
