#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

constexpr int64_t kRealPage = 128;
constexpr int64_t kOddPage = 10;

constexpr Window real_window(int64_t heads, int64_t ratio = 0, int64_t top_k = 0) {
  return {{heads, 512, 64, 128, ratio, top_k}};
}

constexpr Window odd_window(int64_t ratio = 0, int64_t top_k = 0) {
  return {{3, 22, 6, 21, ratio, top_k}};
}

constexpr Pooling kOverlapping{{512, 64, 4, 2}};
constexpr Pooling kWholePage{{512, 64, 128, 1}};
constexpr Pooling kForIndex{{128, 64, 4, 2, true}};
constexpr Pooling kInSlots{{.width = 128, .ratio = 4, .for_index = true, .in_slots = true}};
constexpr Pooling kInPairs{{.width = 512, .rope = 64, .ratio = 2, .keeps_unrotated = true}};
constexpr Pooling kSingly{{.width = 512, .rope = 64, .ratio = 1, .keeps_unrotated = true}};

// As a drafter of DeepSeek-V4.1 makes the calls.
constexpr Window for_blocks(Window window) {
  window.norms_query = false;
  window.takes_tokens = true;
  return window;
}

int64_t page_for(int64_t rope) { return rope % 64 == 0 ? kRealPage : kOddPage; }

void expect_attention(Trial& trial, const Window& window, const std::vector<Chunk>& chunks,
                      bool deterministic = false) {
  const WindowBatch batch(chunks, page_for(window.rope), window.window_tokens);
  trial.describe(fmt::format("{} heads of {}, ratio {}, top {}, FP8 {}, {} rows", window.heads,
                             window.width, window.ratio, window.top_k, window.fp8, batch.rows()));
  Workload workload = window.workload(batch);
  workload.deterministic = deterministic;
  trial.expect_like_reference(workload, [&](Rig& rig) { return window.attend(rig, batch); });
}

void expect_pooling(Trial& trial, const std::vector<Chunk>& chunks) {
  for (const Pooling& pooling :
       {Pooling{{22, 6, 5, 1}}, with_fp8_cache(Pooling{{22, 6, 2, 2}}),
        Pooling{{16, 6, 5, 2, true}}, kOverlapping, with_fp8_cache(kOverlapping), kWholePage,
        with_fp8_cache(kWholePage), kForIndex, kInSlots, kInPairs, with_fp8_cache(kSingly),
        Pooling{{128, 64, 1, 1, true}}}) {
    trial.describe(fmt::format("{} x {}, ratio {}, FP8 {}", pooling.series, pooling.width,
                               pooling.ratio, pooling.fp8));
    const WindowBatch batch(chunks, page_for(pooling.rope), 2);
    trial.expect_like_reference(pooling.workload(batch),
                                [&](Rig& rig) { return pooling.pool(rig, batch); });
  }
}

void window_store_norms_and_rotates_and_fills_only_the_steps_slots(Trial& trial) {
  for (const Window& window : {odd_window(), with_fp8_cache(odd_window()), real_window(64),
                               with_fp8_cache(real_window(8)), for_blocks(real_window(8))}) {
    trial.describe(fmt::format("{} heads of {}, FP8 {}", window.heads, window.width, window.fp8));
    const WindowBatch batch({{7, 131}, kPadding, {1, 1}, {2, 300}}, page_for(window.rope),
                            window.window_tokens);
    trial.expect_like_reference(window.workload(batch),
                                [&](Rig& rig) { return window.store(rig, batch); });
  }
}

// One token at each place in a group, at both ends of a page, and drafts that cross both.
void pool_keys_advances_each_sequence_by_a_token_or_a_few(Trial& trial) {
  expect_pooling(trial,
                 {{1, 1}, {1, 4}, kPadding, {1, 5}, {1, 6}, {1, 7}, {1, 128}, {1, 129}, kPadding});
  expect_pooling(trial, {{4, 4}, {4, 130}, kPadding, {3, 256}, {8, 21}, {2, 10}});
}

// A long chunk overwrites the state that it starts from.
void pool_keys_takes_chunks_that_start_anywhere(Trial& trial) {
  expect_pooling(trial, {{141, 261}, {13, 13}, {1, 8}, kPadding, {17, 128}, {9, 137}});
}

void pool_keys_takes_gates_that_overflow_exp(Trial& trial) {
  const WindowBatch batch({{12, 12}}, kRealPage, 2);
  trial.expect_like_reference(kOverlapping.workload(batch), [&](Rig& rig) {
    // They are so far apart that the largest takes all the weight, whatever the rounding.
    std::vector<float> gates(batch.rows() * 1024);
    for (int64_t i = 0; i < std::ssize(gates); ++i) {
      gates[i] = static_cast<float>(200 * ((5 * (i / 1024) + i % 512) % 12 - 6));
    }
    PoolKeys op = kOverlapping.place(rig, batch);
    op.gates = rig.floats<2>({batch.rows(), 1024}, gates);
    rig.run(op);
    return kOverlapping.read(rig, op);
  });
}

// Lengths on both sides of the window, of a page, of the first entry and of top_k entries.
void window_attention_decodes_over_the_window_and_the_pooled_entries(Trial& trial) {
  for (const Window& window :
       {odd_window(), odd_window(2), with_fp8_cache(odd_window(5, 21)), real_window(8),
        real_window(16, 4, 32), with_fp8_cache(real_window(8, 128))}) {
    expect_attention(trial, window,
                     {{1, 1},
                      {1, 4},
                      kPadding,
                      {1, 127},
                      {1, 128},
                      {1, 129},
                      {1, 133},
                      {1, 700},
                      kPadding,
                      {1, 3}});
  }
}

void window_attention_takes_drafts_and_every_head(Trial& trial) {
  expect_attention(trial, with_fp8_cache(real_window(64, 4, 140)), {{3, 641}, kPadding, {2, 5}});
  expect_attention(trial, real_window(128, 128), {{2, 256}});
  expect_attention(trial, for_blocks(real_window(8)), {{1, 200}, kPadding, {1, 9}});
  expect_attention(trial, real_window(8, 1, 32), {{3, 140}, {1, 9}});
}

void window_attention_takes_chunks_that_start_anywhere(Trial& trial) {
  for (const Window& window : {odd_window(), with_fp8_cache(odd_window(2)), odd_window(5, 21),
                               Window{{3, 22, 6, 300, 2, 133}}}) {
    expect_attention(trial, window, {{150, 150}, kPadding, {1, 40}, {141, 523}, {2, 9}});
  }
  for (const Window& window :
       {real_window(8), with_fp8_cache(real_window(8, 4, 40)), real_window(8, 128)}) {
    expect_attention(trial, window, {{6, 6}, {1, 140}, kPadding, {21, 265}, {2, 9}});
  }
}

void window_attention_takes_one_long_sequence(Trial& trial) {
  for (const bool deterministic : {false, true}) {
    expect_attention(trial, real_window(8, 128), {{1, 17'000}}, deterministic);
    expect_attention(trial, real_window(8, 4, 512), {{2, 2100}}, deterministic);
  }
}

void window_ops_replay_on_another_batch(Trial& trial) {
  const WindowBatch first({{1, 3}, {1, 20}, kPadding, kPadding}, kRealPage, 128, 14);
  const WindowBatch second({{1, 512}, kPadding, {1, 1}, {1, 130}}, kRealPage, 128, 14);
  const auto expect_replay = [&](const auto& ops, auto scenario) {
    trial.expect_replay_like_reference(
        ops.workload(second), [&](Rig& rig) { return (ops.*scenario)(rig, first); },
        [&](Rig& rig) { return (ops.*scenario)(rig, second); });
  };
  expect_replay(real_window(8), &Window::store);
  expect_replay(real_window(8, 4, 40), &Window::attend);
  expect_replay(real_window(8, 128), &Window::attend);
  for (const Pooling& pooling : {kWholePage, kForIndex, kInSlots})
    expect_replay(pooling, &Pooling::pool);
}

}  // namespace

std::vector<Case> window_cases() {
  return {SHOAL_CASE(window_store_norms_and_rotates_and_fills_only_the_steps_slots),
          SHOAL_CASE(pool_keys_advances_each_sequence_by_a_token_or_a_few),
          SHOAL_CASE(pool_keys_takes_chunks_that_start_anywhere),
          SHOAL_CASE(pool_keys_takes_gates_that_overflow_exp),
          SHOAL_CASE(window_attention_decodes_over_the_window_and_the_pooled_entries),
          SHOAL_CASE(window_attention_takes_drafts_and_every_head),
          SHOAL_CASE(window_attention_takes_chunks_that_start_anywhere),
          SHOAL_CASE(window_attention_takes_one_long_sequence),
          SHOAL_CASE(window_ops_replay_on_another_batch)};
}

}  // namespace shoal::conformance
