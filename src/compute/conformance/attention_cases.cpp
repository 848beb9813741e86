#include <algorithm>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

constexpr Mla real_mla(int64_t heads, WeightFormat format = WeightFormat::kBF16) {
  return {{heads, 512, 128, 128, format}, 64};
}

constexpr Mla odd_mla(int64_t heads, WeightFormat format = WeightFormat::kBF16) {
  return {{heads, 133, 27, 69, format}, 6};
}

// GLM-5's heads, which cut through the scale blocks of FP8 weights.
constexpr Mla glm_mla(WeightFormat format) { return {{3, 512, 192, 256, format}, 64, false, 64}; }

// GLM-5.3-Flash's: nothing is rotated, and keys are chosen in fours.
constexpr Mla unrotated_mla(int64_t heads, WeightFormat format = WeightFormat::kBF16) {
  return {{heads, 512, 256, 256, format}, 0, false, 35, 4};
}

constexpr Mla sparse(Mla mla, int64_t top_k) {
  mla.top_k = top_k;
  return mla;
}

constexpr Gqa kOddGqa{{6, 2, 22}};
constexpr Gqa kSmolGqa{{9, 3, 64}};
constexpr Gqa kQwenGqa{{16, 2, 128}};
constexpr Gqa kMinimaxGqa{
    {.heads = 6, .kv_heads = 1, .head_dim = 128, .unrotated = 64, .norm_ranks = 8}};
constexpr Gqa kWideGqa{{.heads = 8, .kv_heads = 1, .head_dim = 256, .unrotated = 192}};
constexpr Gqa kUngrouped{{2, 2, 64}};

Batch mixed_step(int64_t page_size) {
  return {{{37, 70}, kPadding, {1, 1}, {5, 5}, {1, 129}, kPadding}, page_size};
}

// Lengths on both sides of page and tile boundaries.
Batch decode_step(int64_t page_size) {
  return {{{1, 1}, {1, 16}, kPadding, {1, 65}, {1, 128}, {3, 130}, {1, 517}, kPadding, {1, 140}},
          page_size};
}

void mla_store_rotates_queries_and_fills_only_the_steps_slots(Trial& trial) {
  for (const auto& [mla, page_size] : {std::pair{odd_mla(3), 5},
                                       {real_mla(16), 16},
                                       {real_mla(2), 64},
                                       {glm_mla(WeightFormat::kBF16), 16},
                                       {unrotated_mla(2), 16},
                                       {with_fp8_cache(unrotated_mla(2)), 64},
                                       {with_fp8_cache(odd_mla(3)), 5},
                                       {with_fp8_cache(real_mla(2)), 16}}) {
    const Batch batch = mixed_step(page_size);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.store(rig, batch); });
  }
}

void gqa_store_rotates_queries_and_fills_only_the_steps_slots(Trial& trial) {
  for (const auto& [gqa, page_size] : {std::pair{kOddGqa, 5},
                                       {kSmolGqa, 16},
                                       {kQwenGqa, 64},
                                       {with_fp8_cache(kOddGqa), 5},
                                       {with_fp8_cache(kSmolGqa), 16},
                                       {with_fp8_cache(kQwenGqa), 64}}) {
    const Batch batch = mixed_step(page_size);
    trial.expect_like_reference(gqa.workload(batch),
                                [&](Rig& rig) { return gqa.store(rig, batch); });
  }
}

void gqa_store_may_rotate_part_of_each_head(Trial& trial) {
  const Batch batch = mixed_step(16);
  for (const Gqa& gqa : {Gqa{{6, 2, 22, 16}}, Gqa{{9, 3, 64, 32}}, kMinimaxGqa,
                         with_fp8_cache(kMinimaxGqa), kWideGqa, with_fp8_cache(kWideGqa)}) {
    trial.describe(fmt::format("{} of {}", gqa.rope(), gqa.head_dim));
    trial.expect_like_reference(gqa.workload(batch),
                                [&](Rig& rig) { return gqa.store(rig, batch); });
  }
}

void qk_norm_spans_all_heads_and_ranks(Trial& trial) {
  const Batch batch({{5, 9}, kPadding, {1, 1}}, 16);
  for (const Gqa& gqa : {Gqa{{6, 2, 22, 0, 3}}, Gqa{{48, 8, 128, 64, 1}}, kMinimaxGqa}) {
    trial.describe(fmt::format("{} heads on each of {} ranks", gqa.heads, gqa.norm_ranks));
    trial.expect_like_reference(gqa.workload(batch),
                                [&](Rig& rig) { return gqa.norm(rig, batch); });
  }
}

Mla with_keys_apart(Mla mla, WeightFormat keys) {
  mla.up.transposed_keys = keys;
  return mla;
}

void mla_absorb_and_values_use_each_heads_weights(Trial& trial) {
  constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
  for (const Mla& mla : {odd_mla(3), odd_mla(4, kFp8), real_mla(2), real_mla(2, kFp8),
                         glm_mla(kFp8), unrotated_mla(1, kFp8), odd_mla(3, WeightFormat::kInt8),
                         real_mla(1, WeightFormat::kInt8), odd_mla(3, WeightFormat::kNvfp4),
                         odd_mla(3, WeightFormat::kRowFp8), odd_mla(3, WeightFormat::kQ6K),
                         with_keys_apart(real_mla(2, WeightFormat::kQ4K), WeightFormat::kQ50),
                         with_keys_apart(odd_mla(3), WeightFormat::kBF16)}) {
    for (const Batch& batch : {Batch({{1, 1}}, 16), Batch({{130, 130}, kPadding}, 16)}) {
      trial.describe(fmt::format("latent {}, {} rows", mla.up.latent, batch.rows()));
      trial.expect_like_reference(mla.workload(batch),
                                  [&](Rig& rig) { return mla.project(rig, batch); });
    }
  }
}

void mla_decode_attends_over_each_sequences_own_pages(Trial& trial) {
  for (const auto& [mla, page_size] :
       {std::pair{odd_mla(3), 1}, {odd_mla(5), 7}, {real_mla(16), 16}, {real_mla(2), 64}}) {
    trial.describe(fmt::format("pages of {}", page_size));
    const Batch batch = decode_step(page_size);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

void sparse_mla_decode_reads_only_the_selected_keys(Trial& trial) {
  for (const Mla& mla : {sparse(odd_mla(3), 21), sparse(real_mla(2), 140), sparse(real_mla(70), 70),
                         sparse(with_fp8_cache(real_mla(20)), 140)}) {
    trial.describe(fmt::format("{} heads", mla.up.heads));
    const auto top_k = static_cast<int32_t>(mla.top_k);
    const Batch batch({{1, 1}, kPadding, {4, top_k + 2}, {2, 517}, {1, 30}}, 16);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

// Tokens at each place in a group: with no complete one, with top_k, and with more.
void sparse_mla_decode_reads_selected_groups_and_the_unfinished_one(Trial& trial) {
  const Batch decode({{1, 1}, {1, 4}, kPadding, {7, 146}, {1, 519}, {1, 30}}, 16);
  const Batch prefill({{6, 6}, {35, 170}, {1, 9}}, 64);
  for (const auto& [mla, batch] : {std::pair{Mla{odd_mla(3).up, 0, false, 44, 3}, decode},
                                   {unrotated_mla(8), decode},
                                   {with_fp8_cache(unrotated_mla(2)), decode},
                                   {with_fp8_cache(unrotated_mla(2)), prefill}}) {
    trial.describe(fmt::format("{} heads, FP8 {}, {} rows", mla.up.heads, mla.fp8, batch.rows()));
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

void attention_reads_an_fp8_cache(Trial& trial) {
  const Batch prompts({{19, 70}, {3, 130}, {2, 9}}, 16);
  for (const Batch& batch : {decode_step(7), prompts}) {
    for (const Mla& mla : {with_fp8_cache(odd_mla(3)), with_fp8_cache(real_mla(2))}) {
      trial.expect_like_reference(mla.workload(batch),
                                  [&](Rig& rig) { return mla.decode(rig, batch); });
    }
    for (const Gqa& gqa :
         {with_fp8_cache(kOddGqa), with_fp8_cache(kSmolGqa), with_fp8_cache(Gqa{{4, 2, 128}})}) {
      trial.expect_like_reference(gqa.workload(batch),
                                  [&](Rig& rig) { return gqa.attend(rig, batch); });
    }
  }
  for (const Mla& mla : {with_fp8_cache(odd_mla(3)), with_fp8_cache(real_mla(2))}) {
    trial.expect_like_reference(mla.workload(prompts),
                                [&](Rig& rig) { return mla.prefill(rig, prompts); });
  }
}

// The last long row finds no room beside the others, in a back end that copies them.
void sparse_mla_takes_long_rows_among_short_ones(Trial& trial) {
  const Mla mla = sparse(with_fp8_cache(real_mla(2)), 70);
  for (const Batch& batch :
       {Batch({{1, 300}, {33, 90}, kPadding, {32, 150}, {34, 280}, {1, 9}}, 16),
        Batch({{130, 140}, {1, 100}, {2, 5}}, 7)}) {
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

void deterministic_attention_takes_long_and_short_sequences(Trial& trial) {
  const Batch batch({{7, 1027}, kPadding, {1, 300}, {6, 43}}, 16);
  const Mla mla = real_mla(3);
  Workload workload = mla.workload(batch);
  workload.deterministic = true;
  trial.expect_like_reference(workload, [&](Rig& rig) { return mla.decode(rig, batch); });

  const Gqa gqa{{2, 1, 64}};
  const Batch far({{2, 17'000}, {1, 600}, {1, 5}}, 16);
  workload = gqa.workload(far);
  workload.deterministic = true;
  trial.expect_like_reference(workload, [&](Rig& rig) { return gqa.attend(rig, far); });
}

void mla_decode_takes_one_long_sequence_or_many_heads(Trial& trial) {
  for (const auto& [mla, chunk] : {std::pair{real_mla(4), Chunk{1, 4100}},
                                   {real_mla(128), {2, 150}},
                                   {odd_mla(3), {90, 300}}}) {
    const Batch batch({chunk}, 16);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

void mla_prefill_attends_causally_after_a_cached_prefix(Trial& trial) {
  constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
  for (const auto& [mla, page_size] :
       {std::pair{odd_mla(7), 5},
        {odd_mla(2, kFp8), 16},
        {odd_mla(2, WeightFormat::kInt8), 16},
        {with_keys_apart(odd_mla(2, WeightFormat::kQ4K), WeightFormat::kQ80), 16},
        {real_mla(2), 16},
        {real_mla(1, kFp8), 64}}) {
    trial.describe(fmt::format("{} heads, pages of {}", mla.up.heads, page_size));
    const Batch batch({{1, 1}, {33, 33}, {150, 261}, {3, 9}}, page_size);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.prefill(rig, batch); });
  }
}

void mla_prefill_takes_a_prefix_far_longer_than_its_chunk(Trial& trial) {
  for (const auto& [mla, chunk] :
       {std::pair{odd_mla(1), Chunk{200, 2200}}, {real_mla(2), {20, 600}}}) {
    const Batch batch({chunk}, 16);
    trial.expect_like_reference(mla.workload(batch),
                                [&](Rig& rig) { return mla.prefill(rig, batch); });
  }
}

void mla_prefill_expands_with_the_sequences_adapter(Trial& trial) {
  Mla mla = real_mla(2);
  mla.low_rank = 5;
  const Batch batch({{35, 170}, {6, 6}, {3, 9}, {2, 70}}, 64);
  trial.expect_like_reference(mla.workload(batch),
                              [&](Rig& rig) { return mla.prefill(rig, batch); });
}

void gqa_attention_serves_prefill_and_decode_together(Trial& trial) {
  for (const auto& [gqa, page_size] :
       {std::pair{kOddGqa, 1}, {kOddGqa, 7}, {kSmolGqa, 16}, {kQwenGqa, 64}, {kUngrouped, 16}}) {
    for (const Batch& batch :
         {decode_step(page_size), Batch({{140, 200}, {1, 300}, {70, 70}, {2, 9}}, page_size)}) {
      trial.describe(
          fmt::format("head_dim {}, pages of {}, {} rows", gqa.head_dim, page_size, batch.rows()));
      trial.expect_like_reference(gqa.workload(batch),
                                  [&](Rig& rig) { return gqa.attend(rig, batch); });
    }
  }
}

void gqa_attention_takes_heads_of_256(Trial& trial) {
  const Batch prompts({{70, 140}, kPadding, {1, 200}, {2, 9}}, 64);
  for (const auto& [gqa, batch] : {std::pair{kWideGqa, decode_step(16)},
                                   {Gqa{{4, 2, 256, 192}}, prompts},
                                   {with_fp8_cache(Gqa{{2, 1, 256, 192}}), prompts}}) {
    trial.describe(fmt::format("{} heads, FP8 {}, {} rows", gqa.heads, gqa.fp8, batch.rows()));
    trial.expect_like_reference(gqa.workload(batch),
                                [&](Rig& rig) { return gqa.attend(rig, batch); });
  }
}

void gqa_attention_takes_one_long_sequence_or_many_short_ones(Trial& trial) {
  for (const Batch& batch : {Batch({{1, 4100}}, 16), Batch(std::vector<Chunk>(400, {1, 3}), 4)}) {
    trial.expect_like_reference(kSmolGqa.workload(batch),
                                [&](Rig& rig) { return kSmolGqa.attend(rig, batch); });
  }
}

void attention_finds_one_key_whose_score_overflows_exp(Trial& trial) {
  constexpr int64_t kWidth = 64;
  const Batch batch({{1, 700}, {1, 700}, {1, 700}}, 16);
  trial.expect_like_reference(Gqa{{1, 1, kWidth}}.workload(batch), [&](Rig& rig) -> Results {
    Random random(7);
    const std::vector<float> queries = batch.random_rows(random, kWidth);
    std::vector<float> cache = batch.random_cache(random, 2 * kWidth);
    for (int64_t s = 0; s < 3; ++s) {
      std::copy_n(&queries[s * kWidth], kWidth, &cache[batch.slot(s, s * 349) * 2 * kWidth]);
    }
    const GqaAttention op{rig.activations<3>({3, 1, kWidth}, queries),
                          rig.cache({batch.pages, 16, 2 * kWidth}, cache), batch.place(rig), 8,
                          rig.activations<3>({3, 1, kWidth})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().gemm(1))};
  });
}

void stores_and_attention_replay_on_another_batch(Trial& trial) {
  const Batch first({{1, 3}, {1, 20}, kPadding, kPadding}, 16, 80);
  const Batch second({{1, 900}, kPadding, {1, 1}, {1, 130}}, 16, 80);
  const auto expect_replay = [&](const auto& attention, auto scenario) {
    trial.expect_replay_like_reference(
        attention.workload(second), [&](Rig& rig) { return (attention.*scenario)(rig, first); },
        [&](Rig& rig) { return (attention.*scenario)(rig, second); });
  };
  expect_replay(real_mla(4), &Mla::store);
  expect_replay(real_mla(4), &Mla::project);
  expect_replay(real_mla(4), &Mla::decode);
  expect_replay(sparse(with_fp8_cache(real_mla(4)), 140), &Mla::decode);
  expect_replay(unrotated_mla(2), &Mla::decode);
  expect_replay(kMinimaxGqa, &Gqa::norm);
  expect_replay(kSmolGqa, &Gqa::store);
  expect_replay(kSmolGqa, &Gqa::attend);
}

}  // namespace

std::vector<Case> attention_cases() {
  return {SHOAL_CASE(mla_store_rotates_queries_and_fills_only_the_steps_slots),
          SHOAL_CASE(gqa_store_rotates_queries_and_fills_only_the_steps_slots),
          SHOAL_CASE(gqa_store_may_rotate_part_of_each_head),
          SHOAL_CASE(qk_norm_spans_all_heads_and_ranks),
          SHOAL_CASE(mla_absorb_and_values_use_each_heads_weights),
          SHOAL_CASE(mla_decode_attends_over_each_sequences_own_pages),
          SHOAL_CASE(sparse_mla_decode_reads_only_the_selected_keys),
          SHOAL_CASE(sparse_mla_decode_reads_selected_groups_and_the_unfinished_one),
          SHOAL_CASE(attention_reads_an_fp8_cache),
          SHOAL_CASE(sparse_mla_takes_long_rows_among_short_ones),
          SHOAL_CASE(deterministic_attention_takes_long_and_short_sequences),
          SHOAL_CASE(mla_decode_takes_one_long_sequence_or_many_heads),
          SHOAL_CASE(mla_prefill_attends_causally_after_a_cached_prefix),
          SHOAL_CASE(mla_prefill_takes_a_prefix_far_longer_than_its_chunk),
          SHOAL_CASE(mla_prefill_expands_with_the_sequences_adapter),
          SHOAL_CASE(gqa_attention_serves_prefill_and_decode_together),
          SHOAL_CASE(gqa_attention_takes_heads_of_256),
          SHOAL_CASE(gqa_attention_takes_one_long_sequence_or_many_short_ones),
          SHOAL_CASE(attention_finds_one_key_whose_score_overflows_exp),
          SHOAL_CASE(stores_and_attention_replay_on_another_batch)};
}

}  // namespace shoal::conformance
