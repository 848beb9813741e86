#pragma once

#include <chrono>

#include "bench/host/child.h"
#include "cluster/control/remote_steps.h"
#include "text/tokenizer/tokenizer.h"

namespace shoal::bench {

// A model whose steps take a fixed time and no CPU, with one rank a group.
struct StandIn {
  using Clock = std::chrono::steady_clock;

  int64_t groups = 0;
  Clock::duration step{};
  cluster::StepBounds bounds;
  std::vector<TokenId> words;  // What it draws from.
  cluster::LinkRules rules;

  // Steps end at multiples of `step` in every process, as those of groups that share experts do.
  Clock::time_point step_end_after(Clock::time_point time) const {
    return Clock::time_point((time.time_since_epoch() / step + 1) * step);
  }
};

// It draws the tokens that are whole text.
StandIn make_stand_in(const Tokenizer& tokenizer, int64_t groups, StandIn::Clock::duration step,
                      const cluster::StepBounds& bounds);

// Runs every rank, as threads that serve the leader at the port that the parent names.
void run_ranks(const StandIn& model, const Line& parent);

}  // namespace shoal::bench
