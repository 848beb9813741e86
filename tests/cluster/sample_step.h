#pragma once

#include "cluster/control/remote_steps.h"

namespace shoal::cluster {

inline constexpr StepBounds kBounds{
    .vocab = 100, .longest_request = 50, .request_indices = 4, .tokens = 64};

inline StepPlan sample_step() {
  const Request request{.prompt = {5, 6, 7},
                        .sampling = {.max_new_tokens = 9, .logit_bias = {{3, -1.5F}}},
                        .logprobs = LogprobParams{.prompt_start = 0}};
  return {.id = StepId{7},
          .rows = {{.request = std::make_shared<Request>(request),
                    .request_index = 2,
                    .tokens = {TokenRef::known(5), TokenRef::last_sampled(2)},
                    .pages = {PageId{4}},
                    .first_scored = 1,
                    .scored = 2,
                    .window_pages = {PageId{3}}}}};
}

}  // namespace shoal::cluster
