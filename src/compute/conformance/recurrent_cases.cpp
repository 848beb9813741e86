#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

constexpr Recurrence kOddGdn{{6, 2, 22, 37}};
constexpr Recurrence kOddKda{{3, 3, 22, 21, kLeastLogDecay}};
constexpr Recurrence kGdn{{2, 1, 128, 128}};
constexpr Recurrence kKda{{1, 1, 128, 128, -4}};

void expect_recurrence(Trial& trial, const StateBatch& batch,
                       const std::vector<Recurrence>& layers = {kOddGdn, kOddKda, kGdn, kKda}) {
  for (const Recurrence& layer : layers) {
    const std::string shape =
        fmt::format("{} heads of {} x {}, {} decays, {} rows", layer.heads, layer.key_width,
                    layer.value_width, layer.decays(), batch.rows());
    trial.describe("ShortConv, " + shape);
    trial.expect_like_reference(layer.workload(batch),
                                [&](Rig& rig) { return layer.convolve(rig, batch); });
    trial.describe("DeltaRule, " + shape);
    trial.expect_like_reference(layer.workload(batch),
                                [&](Rig& rig) { return layer.advance(rig, batch); });
  }
}

// A token that starts a request, ends a page, starts a block, settles one, or follows a checkpoint.
void recurrences_advance_each_sequence_by_a_token(Trial& trial) {
  expect_recurrence(trial, StateBatch({{{1, 1}},
                                       {{1, 32}, 16},
                                       {kPadding},
                                       {{1, 49}, 32},
                                       {{1, 18}},
                                       {{1, 50}, 32},
                                       {{1, 65}, 64, 0, true},
                                       {{1, 3}},
                                       {{0, 0}}},
                                      32));
}

// Drafts cross the end of a block and of a page, fill the log, and come after accepted ones.
void recurrences_keep_drafts_in_the_log(Trial& trial) {
  expect_recurrence(trial, StateBatch({{{4, 34}, 16, 3},
                                       {{8, 56}, 32, 7},
                                       {kPadding},
                                       {{8, 48}, 16, 7},
                                       {{3, 35}, 32, 2, true},
                                       {{2, 17}, 0, 1},
                                       {{2, 40}, 32, 1}},
                                      32));
}

// Long ones overwrite the log and the inputs that they start from, and write several checkpoints.
void recurrences_take_chunks_that_start_anywhere(Trial& trial) {
  expect_recurrence(trial, StateBatch({{{67, 67}},
                                       {{1, 24}, 16},
                                       {{2, 0}},
                                       {{59, 96}, 16},
                                       {{33, 97}, 64, 0, true},
                                       {{13, 13}},
                                       {{2, 9}}},
                                      32));
}

void recurrences_take_decays_from_none_to_total(Trial& trial) {
  expect_recurrence(trial, StateBatch({{{50, 77}, 16}, {{1, 32}, 16}}, 64),
                    {{{4, 2, 128, 128}, true}, {{4, 4, 128, 128, kLeastLogDecay}, true}});
}

void recurrences_replay_on_another_batch(Trial& trial) {
  const StateBatch first({{{1, 3}}, {{1, 20}, 16}, {kPadding}, {kPadding}}, 16, 12);
  const StateBatch second({{{1, 34}, 16}, {kPadding}, {{1, 17}, 16, 0, true}, {{1, 16}}}, 16, 12);
  for (const auto scenario : {&Recurrence::convolve, &Recurrence::advance}) {
    trial.expect_replay_like_reference(
        kKda.workload(second), [&](Rig& rig) { return (kKda.*scenario)(rig, first); },
        [&](Rig& rig) { return (kKda.*scenario)(rig, second); });
  }
}

}  // namespace

std::vector<Case> recurrent_cases() {
  return {SHOAL_CASE(recurrences_advance_each_sequence_by_a_token),
          SHOAL_CASE(recurrences_keep_drafts_in_the_log),
          SHOAL_CASE(recurrences_take_chunks_that_start_anywhere),
          SHOAL_CASE(recurrences_take_decays_from_none_to_total),
          SHOAL_CASE(recurrences_replay_on_another_batch)};
}

}  // namespace shoal::conformance
