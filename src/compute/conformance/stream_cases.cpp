#include <algorithm>
#include <cmath>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

using Delta = Mixing::Delta;
using Reads = Mixing::Reads;

void expect_mixing(Trial& trial, const Mixing& mixing, int64_t tokens) {
  trial.describe(fmt::format("{} tokens, {} x {}, delta {}, last {}", tokens, mixing.streams,
                             mixing.hidden, static_cast<int>(mixing.delta), mixing.is_last));
  trial.expect_like_reference(mixing.workload(tokens),
                              [&](Rig& rig) { return mixing.mix(rig, tokens); });
}

void mix_streams_writes_each_kind_of_delta_and_reads_the_next_input(Trial& trial) {
  for (const auto [streams, hidden] : {Shape<2>{1, 37}, {3, 37}, {4, 256}}) {
    for (const Delta delta : {Delta::kNone, Delta::kMixed, Delta::kWithApart, Delta::kAdded}) {
      for (const bool is_last : {false, true}) {
        expect_mixing(trial, {streams, hidden, delta, is_last}, 5);
      }
    }
  }
}

void mix_streams_reads_as_the_connection_before_said(Trial& trial) {
  for (const auto [streams, hidden, tokens] : {Shape<3>{3, 37, 5}, {4, 256, 5}, {4, 256, 70}}) {
    expect_mixing(trial, {streams, hidden, Delta::kNone, false, true, Reads::kFirst}, tokens);
    expect_mixing(trial, {streams, hidden, Delta::kMixed, false, true, Reads::kDelayed}, tokens);
    expect_mixing(trial, {streams, hidden, Delta::kWithApart, true, false, Reads::kDelayed},
                  tokens);
  }
}

void mix_streams_takes_real_widths_and_any_number_of_rows(Trial& trial) {
  for (const auto [tokens, hidden] : {Shape<2>{1, 4096}, {4, 7168}, {70, 256}}) {
    expect_mixing(trial, {.streams = 4, .hidden = hidden, .rounds_rows = true, .rounds = 20},
                  tokens);
  }
}

void mix_streams_replays_on_other_rows(Trial& trial) {
  const Mixing mixing{4, 256};
  trial.expect_replay_like_reference(
      mixing.workload(3), [&](Rig& rig) { return mixing.mix(rig, 3, 1); },
      [&](Rig& rig) { return mixing.mix(rig, 3, 2); });
}

void mix_snapshots_weighs_each_number_of_them_and_sets_the_sum_aside(Trial& trial) {
  for (const Snapshots& call : {Snapshots{37, 3, 0, true, 0},
                                {37, 3, 2, true, 2, true},
                                {256, 3, 0, true, 0},
                                {256, 3, 0, false, 1, true},
                                {256, 3, 1, true, 1},
                                {256, 3, 3, false, 0, true},
                                {256, kMaxSnapshots, kMaxSnapshots, false, 2},
                                {7168, 8, 7, true, 2, true, true}}) {
    trial.describe(fmt::format("{} of {}, {} deltas", call.count, call.hidden, call.deltas));
    const int64_t tokens = call.hidden > 256 ? 2 : 5;
    trial.expect_like_reference(call.workload(tokens),
                                [&](Rig& rig) { return call.mix(rig, tokens); });
  }
}

}  // namespace

Workload Mixing::workload(int64_t tokens) const {
  Workload workload = workload_of(tokens);
  workload.hidden = hidden;
  workload.streams = streams;
  workload.delays_reads = workload.power_of_two_scales = reads != Reads::kOwn;
  return workload;
}

MixStreams Mixing::place(Rig& rig, int64_t tokens, uint64_t seed) const {
  Random random(seed);
  const int64_t width = streams * hidden;
  const int64_t logits = is_last ? streams : streams * (streams + 2);
  const int64_t weights = streams * (streams + 1);
  const Shape<2> rows{tokens, hidden};
  const bool mixes = delta == Delta::kMixed || delta == Delta::kWithApart;
  const float spread = 1 / std::sqrt(static_cast<float>(width));
  std::vector<float> residual = rows_with_faults(random, tokens, width);
  // With given weights an infinity spoils one value, or once rounded perhaps all of its run.
  if (reads != Reads::kOwn)
    std::ranges::replace_if(residual, [](float x) { return std::isinf(x); }, kNan);
  MixStreams op{
      .residual = rig.floats<2>({tokens, width}, residual, Strides::kDense),
      .mixes = delta != Delta::kAdded,
      .coefficients =
          rig.floats<2>({tokens, weights}, random.normals(mixes ? tokens * weights : 0, 0.1F, 0.4F),
                        Strides::kDense),
      .next = {.weight = rig.floats<2>({logits, width}, random.normals(logits * width, spread),
                                       Strides::kDense),
               .base = rig.list(random.normals(logits, 0.5F)),
               .scale = rig.list(is_last ? std::vector{0.7F} : std::vector{0.7F, 0.5F, 1.0F}),
               .epsilon = 0.01F,
               .rounds = rounds},
      .gain = rig.list(random.normals(hidden, 0.2F, 1)),
      .epsilon = 0.25F,
      .out =
          rig.activations<2>(rows, random.normals(delta == Delta::kMixed ? tokens * hidden : 0))};
  if (delta == Delta::kMixed) {
    op.delta = op.out;
  } else if (delta != Delta::kNone) {
    op.delta = rig.activations<2>(rows, random.normals(tokens * hidden));
  }
  if (delta == Delta::kWithApart)
    op.apart = rig.activations<2>(rows, random.normals(tokens * hidden));
  op.starts = reads == Reads::kFirst;
  if (reads != Reads::kOwn) {
    op.reads = rig.floats<2>({tokens, streams},
                             random.normals(op.starts ? 0 : tokens * streams, 0.2F, 0.5F),
                             Strides::kDense);
  }
  return op;
}

Results Mixing::mix(Rig& rig, int64_t tokens, uint64_t seed) const {
  MixStreams op = place(rig, tokens, seed);
  const RoundedOutput rounded(rig, op.out.shape);
  if (rounds_rows) op.rounded = rounded.rows();
  rig.run(op);
  // A logit has the errors of its product and of the streams' norm, and they become relative errors
  // in its weight. So does the rounding of exp()'s argument, which may be as large as 8.
  const double weights = 2 * summing(streams * hidden) + 8 * 8 * summing(1);
  const double out = weights + summing(hidden);
  Results results{
      rig.read("residual", op.residual, delta == Delta::kNone ? 0 : summing(streams + 2)),
      rig.read("coefficients", op.coefficients,
               is_last ? 0 : weights + summing(2 * streams * rounds)),
      rig.read("out", op.out, out)};
  if (reads != Reads::kOwn) results.push_back(rig.read("reads", op.reads, is_last ? 0 : weights));
  if (rounds_rows) results.push_back(rounded.read(op.out, out));
  return results;
}

Workload Snapshots::workload(int64_t tokens) const {
  Workload workload = workload_of(tokens);
  workload.hidden = hidden;
  workload.snapshots = room;
  return workload;
}

Results Snapshots::mix(Rig& rig, int64_t tokens) const {
  constexpr float kScoreDeviation = 1.5F;
  Random random(1);
  const Shape<2> rows{tokens, hidden};
  std::vector<float> kept(tokens * room * hidden, kNan);
  for (int64_t i = 0; i < tokens * room; ++i) {
    if (i % room >= count) continue;
    std::ranges::copy(random.normals(hidden, 0.5F + static_cast<float>(i % 3)), &kept[i * hidden]);
  }
  if (count > 0 && tokens > 2) kept[room * hidden] = kNan;
  MixSnapshots op{
      .residual = rig.floats<2>(rows, random.normals(tokens * hidden), Strides::kDense),
      .snapshots = rig.floats<3>({tokens, room, hidden}, kept, Strides::kDense),
      .count = count,
      .sets_aside = sets_aside,
      .score_gain = rig.list(random.normals(hidden, 0.2F, 1)),
      .score_weight =
          rig.list(random.normals(hidden, kScoreDeviation / std::sqrt(static_cast<float>(hidden)))),
      .gain = rig.list(random.normals(hidden, 0.2F, 1)),
      .epsilon = 0.25F,
      .out = rig.activations<2>(rows, random.normals(deltas == 1 ? tokens * hidden : 0))};
  if (deltas == 1) op.delta = op.out;
  if (deltas == 2) {
    op.delta = rig.activations<2>(rows, random.normals(tokens * hidden));
    op.apart = rig.activations<2>(rows, random.normals(tokens * hidden));
  }
  if (keeps_mixture) op.mixture = rig.activations<2>(rows);
  const RoundedOutput rounded(rig, rows);
  if (rounds_rows) op.rounded = rounded.rows();
  rig.run(op);
  // The errors of a score's product and norm, and of exp()'s argument, are relative in its weight.
  const double mixture =
      kScoreDeviation * kScoreDeviation * 2 * summing(hidden) + 8 * 8 * summing(1);
  const double out = mixture + summing(hidden);
  const double sum = deltas == 2 ? summing(2) : 0;
  Results results{rig.read("residual", op.residual, sum), rig.read("snapshots", op.snapshots, sum),
                  rig.read("out", op.out, out)};
  if (keeps_mixture) results.push_back(rig.read("mixture", op.mixture, mixture));
  if (rounds_rows) results.push_back(rounded.read(op.out, out));
  return results;
}

std::vector<Case> stream_cases() {
  return {SHOAL_CASE(mix_streams_writes_each_kind_of_delta_and_reads_the_next_input),
          SHOAL_CASE(mix_streams_reads_as_the_connection_before_said),
          SHOAL_CASE(mix_streams_takes_real_widths_and_any_number_of_rows),
          SHOAL_CASE(mix_streams_replays_on_other_rows),
          SHOAL_CASE(mix_snapshots_weighs_each_number_of_them_and_sets_the_sum_aside)};
}

}  // namespace shoal::conformance
