// Offsets past 2^31 elements, in every op that can form one. The conformance suite has the caches'.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "compute/conformance/batch.h"
#include "compute/conformance/fixture.h"
#include "compute/conformance/scenarios.h"

namespace shoal::conformance {
namespace {

constexpr int64_t kFar = (int64_t{1} << 31) + 1024;

// Moves arrays of two rows to memory where the second row lies kFar elements after the first.
class Spreader {
 public:
  Spreader(Device& device, bool spreads) : device_(device), spreads_(spreads) {}

  template <int Rank>
  Activations<Rank> operator()(const Activations<Rank>& near) {
    if (!spreads_) return near;
    const int64_t size = size_of(near.type);
    const int64_t row_bytes = near.stride[0] * size;
    Activations<Rank> far = near;
    far.data = memory_.emplace_back(device_.allocate(kFar * size + row_bytes)).get();
    far.stride[0] = kFar;
    for (int64_t row = 0; row < 2; ++row) {
      rows_.push_back({near.rows(row, 1).data, far.rows(row, 1).data, row_bytes});
      device_.upload(rows_.back().far, rows_.back().near, row_bytes);
    }
    return far;
  }

  View<float, 2> operator()(const View<float, 2>& near) {
    return (*this)(Activations<2>(near)).as<float>();
  }

  bool spreads() const { return spreads_; }

  void bring_back() {
    for (const auto& [near, far, bytes] : rows_) device_.upload(near, far, bytes);
    rows_.clear();
    memory_.clear();
  }

 private:
  struct Row {
    std::byte* near;
    std::byte* far;
    int64_t bytes;
  };

  Device& device_;
  bool spreads_;
  std::vector<Buffer> memory_;
  std::vector<Row> rows_;
};

bool is_finite(float value) { return std::isfinite(value); }

class LargeOffsets : public BackendTest {
 protected:
  // `run(rig, random, far)` gives the same results whether or not `far` moves its arrays.
  template <class Run>
  void expect_far_like_near(const Workload& workload, const Run& run) {
    const auto results = [&](bool spreads) {
      Rig rig = *open(workload);
      Random random(1);
      Spreader far(rig.device(), spreads);
      return Results(run(rig, random, far));
    };
    const Results near = results(false);
    const Results far = results(true);
    for (size_t i = 0; i < near.size(); ++i) {
      EXPECT_TRUE(std::ranges::all_of(near[i].values, is_finite)) << near[i].name;
      EXPECT_EQ(far[i].values, near[i].values) << near[i].name;
    }
  }

  // The experts' rows and their sum, for all tokens at once and for the last few alone.
  void expect_last_tokens_as_alone(const FfnShape& shape, int64_t tokens) {
    constexpr int64_t kTopK = 8;
    constexpr int64_t kLast = 5;
    constexpr int64_t kDistinct = 101;
    const int64_t hidden = shape.hidden;
    Workload workload = workload_of(tokens);
    workload.moe = {MoeWorkload{shape, shape.count, kTopK, tokens}};
    Rig rig = *open(workload);
    Device& device = rig.device();
    Random random(2);
    // Experts are windows on one matrix, which is quick to make.
    const HostMatrix values(random, 2 * hidden, 2 * hidden, DType::kFp8);
    const auto ffn_of = [&](int64_t expert, FfnPart part) {
      const int64_t blocks = hidden / kFp8Block;
      const int64_t window = 3 * expert + static_cast<int64_t>(part);
      const bool down = part == FfnPart::kDown;
      return values.source().part(window / blocks % blocks * kFp8Block, down ? hidden : shape.width,
                                  window % blocks * kFp8Block, down ? shape.width : hidden);
    };
    const auto experts = device.pack(shape, ffn_of);

    std::vector<int32_t> choices(tokens * kTopK);
    std::vector<int32_t> sources(tokens);
    for (int32_t& slot : choices) slot = random.below(shape.count);
    for (int32_t& source : sources) source = random.below(kDistinct);
    choices.back() = static_cast<int32_t>(shape.count - 1);
    const View<int32_t, 2> slots(rig.list(choices).data, {tokens, kTopK});
    const View<float, 2> weights(rig.list(random.normals(tokens * kTopK)).data, {tokens, kTopK});
    const Buffer in_memory = device.allocate(2 * tokens * hidden);
    const Activations<2> in(in_memory.get(), DType::kBF16, {tokens, hidden});
    rig.run(GatherRows{rig.activations<2>({kDistinct, hidden}, random.normals(kDistinct * hidden)),
                       rig.list(sources), in});

    const auto last_of = [&](int64_t count) {
      const int64_t first = tokens - count;
      const Buffer memory = device.allocate(2 * count * (kTopK + 1) * hidden);
      const Activations<3> rows(memory.get(), DType::kBF16, {count, kTopK, hidden});
      const Activations<2> out(memory.get() + 2 * rows.elements(), DType::kBF16, {count, hidden});
      rig.run(RunExperts{in.rows(first, count), slots.rows(first, count), experts.get(), 0, rows});
      rig.run(Combine{rows, slots.rows(first, count), weights.rows(first, count), {}, out});
      const auto last = rig.activations<2>({kLast, hidden});
      rig.run(GatherRows{out.rows(count - kLast, kLast), rig.list<int32_t>({0, 1, 2, 3, 4}), last});
      return rig.read("last", last).values;
    };
    const std::vector<float> alone = last_of(kLast);
    EXPECT_TRUE(std::ranges::all_of(alone, is_finite));
    EXPECT_NE(alone.back(), 0);
    EXPECT_TRUE(last_of(tokens) == alone);

    // The last expert's weights lie furthest in, and must act as they do at the start.
    const auto lone =
        device.pack(FfnShape{1, hidden, shape.width, shape.format},
                    [&](int64_t, FfnPart part) { return ffn_of(shape.count - 1, part); });
    const auto through = [&](const Ffns* ffns) {
      const auto slot = static_cast<int32_t>(ffns->shape().count - 1);
      const auto out = rig.activations<3>({1, 1, hidden}, {}, Strides::kDense);
      rig.run(RunExperts{in.rows(0, 1), {rig.list<int32_t>({slot}).data, {1, 1}}, ffns, 0, out});
      return rig.read("out", out).values;
    };
    EXPECT_TRUE(through(experts.get()) == through(lone.get()));
  }
};

INSTANTIATE_TEST_SUITE_P(, LargeOffsets, testing::Values("cuda", "cuda_fa3"), backend_name);

TEST_P(LargeOffsets, RowOpsReachFarRows) {
  expect_far_like_near(workload_of(2), [](Rig& rig, Random& random, Spreader& far) -> Results {
    const auto residual = rig.floats<2>({2, 128});
    const auto out = rig.activations<2>({2, 128});
    const auto gain = rig.list(random.normals(128));
    const View<float, 2> far_residual = far(residual);
    const Activations<2> far_out = far(out);
    rig.run(Embed{rig.list<StepToken>({{TokenRef::known(3)}, {TokenRef::known(9)}}),
                  {},
                  rig.random_weights(MatrixShape{{16}, 128}, random),
                  {},
                  far_residual});
    rig.run(AddNorm{far_residual, far(rig.activations<2>({2, 128}, random.normals(256))), gain,
                    0.1F, far_out});
    rig.run(RmsNorm{far_out.split_heads(1), gain, 0.1F});
    far.bring_back();
    return {rig.read("residual", residual), rig.read("out", out)};
  });
}

TEST_P(LargeOffsets, FfnsAndRoutingReachFarRows) {
  const FfnShape dense{1, 128, 128, WeightFormat::kBlockFp8};
  const FfnShape experts{4, 128, 128};
  Workload workload = workload_of(2);
  workload.dense_ffns = {dense};
  workload.moe = {MoeWorkload{experts, 4, 2, 2}};
  expect_far_like_near(workload, [&](Rig& rig, Random& random, Spreader& far) -> Results {
    const Activations<2> in = far(rig.activations<2>({2, 128}, random.normals(256)));
    const auto out = rig.activations<2>({2, 128});
    const Activations<2> far_out = far(out);
    const auto rows = rig.activations<3>({2, 2, 128}, {}, Strides::kDense);
    const Route route{.tokens = rig.list<StepToken>({{.slot = 1}, {.slot = 2}}),
                      .logits = far(rig.floats<2>({2, 4}, random.normals(8))),
                      .slot_of_expert = rig.list<int32_t>({0, 1, 2, 3}),
                      .slots = rig.integers<2>({2, 2}),
                      .weights = rig.floats<2>({2, 2}, {}, Strides::kDense)};
    rig.run(route);
    rig.run(FeedForward{in, rig.random_weights(dense, random), far_out});
    rig.run(RunExperts{in, route.slots, rig.random_weights(experts, random), 0, rows});
    rig.run(Combine{rows, route.slots, route.weights, far_out, far_out});
    far.bring_back();
    return {rig.read("out", out)};
  });
}

TEST_P(LargeOffsets, MlaReachesFarQueriesAndResults) {
  const Batch batch({{2, 20}}, 16);
  const MlaUpShape up{2, 512, 128, 128, WeightFormat::kBlockFp8};
  Workload workload = batch.workload();
  workload.mla = {MlaWorkload{up, 64, 2}};
  expect_far_like_near(workload, [&](Rig& rig, Random& random, Spreader& far) -> Results {
    const MlaUp* weights = rig.random_weights(up, random);
    const KvLayer cache = rig.cache({batch.pages, 16, 576}, batch.random_cache(random, 576));
    const Sequences sequences = batch.place(rig);
    const auto query = far(rig.activations<3>({2, 2, 192}, random.normals(768)));
    const auto absorbed = far(rig.activations<3>({2, 2, 576}));
    const auto latents = far(rig.activations<3>({2, 2, 512}));
    const auto decoded = rig.activations<3>({2, 2, 128});
    const auto prefilled = rig.activations<3>({2, 2, 128});
    rig.run(MlaStore{
        rig.list(batch.tokens), query, far(rig.activations<2>({2, 576}, random.normals(1152))),
        rig.list(random.normals(512)), 0.1F, batch.random_rope(rig, random, 64), cache});
    rig.run(MlaAbsorb{query, weights, absorbed});
    rig.run(MlaDecode{absorbed, cache, sequences, 0.05F, latents});
    rig.run(MlaValues{latents, weights, far(decoded)});
    rig.run(MlaPrefill{query, cache, sequences.pages.rows(batch.sequences[0].first_page, 2), 20,
                       weights, 0.05F, far(prefilled)});
    far.bring_back();
    return {rig.read("decoded", decoded), rig.read("prefilled", prefilled)};
  });
}

TEST_P(LargeOffsets, GqaReachesFarQueriesAndResults) {
  const Batch batch({{2, 20}}, 16);
  Workload workload = batch.workload();
  workload.gqa = {GqaWorkload{2, 2, 64}};
  expect_far_like_near(workload, [&](Rig& rig, Random& random, Spreader& far) -> Results {
    const auto heads = [&] { return far(rig.activations<3>({2, 2, 64}, random.normals(256))); };
    const KvLayer cache = rig.cache({batch.pages, 16, 256}, batch.random_cache(random, 256));
    const auto query = heads();
    const auto out = rig.activations<3>({2, 2, 64});
    rig.run(GqaStore{rig.list(batch.tokens), query, heads(), heads(),
                     batch.random_rope(rig, random, 64), cache});
    rig.run(GqaAttention{query, cache, batch.place(rig), 0.1F, far(out)});
    far.bring_back();
    return {rig.read("out", out)};
  });
}

TEST_P(LargeOffsets, TheIndexerReachesFarPages) {
  constexpr int64_t kTokens = 16;
  Workload workload = workload_of(kTokens);
  workload.index = {IndexWorkload{8, 128, 1, 64, kTokens}};
  const auto select_on = [&](int64_t page) {
    Rig rig = *open(workload);
    Random random(3);
    Batch batch({{kTokens, kTokens}}, kTokens);
    batch.page_list[batch.sequences[0].first_page] = static_cast<PageId>(page);
    for (StepToken& token : batch.tokens) token.slot = batch.slot(0, token.position);
    const int64_t entries = (page + 1) * kTokens;
    const Buffer keys = rig.device().allocate(entries * 128);
    const Buffer scales = rig.device().allocate(entries * 4);
    const IndexCache cache{{keys.get(), DType::kFp8, {page + 1, kTokens, 128}},
                           {reinterpret_cast<float*>(scales.get()), {page + 1, kTokens}}};
    const IndexStore store{
        .tokens = rig.list(batch.tokens),
        .query = rig.activations<3>({kTokens, 8, 128}, random.normals(kTokens * 8 * 128)),
        .key = rig.activations<2>({kTokens, 128}, random.normals(kTokens * 128)),
        .gain = rig.list(random.normals(128)),
        .bias = rig.list(random.normals(128)),
        .rope = batch.random_rope(rig, random, 64),
        .cache = cache,
        .query_codes = rig.typed<3>(DType::kFp8, {kTokens, 8, 128}),
        .head_weights = rig.floats<2>({kTokens, 8}, random.normals(kTokens * 8))};
    const auto selected = rig.integers<2>({kTokens, 1});
    rig.run(store);
    rig.run(IndexSelect{store.query_codes, store.head_weights, cache, batch.place(rig), selected});
    return rig.read("selected", selected).values;
  };
  const std::vector<float> near = select_on(1);
  EXPECT_GT(std::ranges::max(near), 0);
  EXPECT_EQ(select_on(kFar / (kTokens * 128) + 1), near);
}

TEST_P(LargeOffsets, StreamsAndWindowsReachFarRowsAndPages) {
  const Mixing mixing{4, 128, Mixing::Delta::kWithApart};
  const Window window{{2, 512, 64, 128, 2}};
  const Pooling pooling{{512, 64, 2, 1}};
  const WindowBatch batch({{2, 2}}, 128, 128);
  Workload workload = window.workload(batch);
  workload.streams = mixing.streams;
  workload.hidden = mixing.hidden;
  expect_far_like_near(workload, [&](Rig& rig, Random& random, Spreader& far) -> Results {
    MixStreams mix = mixing.place(rig, 2);
    const Activations<2> mixed = mix.out;
    mix.delta = far(rig.activations<2>({2, 128}, random.normals(256)));
    mix.apart = mix.delta;
    mix.out = far(mix.out);
    rig.run(mix);

    // One page is the sequence's in every array.
    const int64_t page = far.spreads() ? kFar / (kKeptStates * 1024) + 1 : 1;
    std::vector<Buffer> pools;
    const auto pool_of = [&](DType type, int64_t entries, int64_t width) {
      const Shape<3> shape{page + 1, entries, width};
      const int64_t bytes = Extents<3>::dense(shape).elements() * size_of(type);
      return Activations<3>(pools.emplace_back(rig.device().allocate(bytes)).get(), type, shape);
    };
    constexpr int64_t kPageSize = 32;
    const auto pages = rig.list<PageId>({static_cast<PageId>(page)});
    PoolKeys pool = pooling.place(rig, batch);
    pool.values = pool.gates = far(rig.floats<2>({2, 512}, random.normals(1024)));
    pool.sequences = {rig.list<Sequence>({{0, 2, 2}}), pages, 2, pages};
    pool.states = pool_of(DType::kF32, kKeptStates, 1024).as<float>();
    pool.cache = pool_of(DType::kBF16, kPageSize / 2, 512);
    const WindowStore store{
        rig.list<StepToken>({{.position = 0, .window_slot = page * kPageSize},
                             {.position = 1, .window_slot = page * kPageSize + 1}}),
        far(rig.activations<3>({2, 2, 512}, random.normals(2048))),
        far(rig.activations<2>({2, 512}, random.normals(1024))),
        pool.gain,
        0.1F,
        pool.rope,
        pool_of(DType::kBF16, kPageSize, 512)};
    const auto out = rig.activations<3>({2, 2, 512});
    rig.run(store);
    rig.run(pool);
    rig.run(WindowAttention{store.query,
                            store.window,
                            128,
                            pool.cache,
                            {},
                            pool.sequences,
                            rig.list(random.normals(2)),
                            0.05F,
                            pool.rope,
                            far(out)});
    far.bring_back();
    return {
        rig.read("mixed", mixed), rig.read("out", out), {"state", rig.fetch(pool.states[page][1])}};
  });
}

TEST_P(LargeOffsets, GatesAndSnapshotsReachFarRows) {
  expect_far_like_near(workload_of(2), [](Rig& rig, Random& random, Spreader& far) -> Results {
    const auto floats = [&](int64_t width) {
      return far(rig.floats<2>({2, width}, random.normals(2 * width)));
    };
    const auto gain = rig.list(random.normals(128));
    const auto out = rig.activations<2>({2, 128});
    const Activations<2> rows = far(out);
    const Activations<2> merged = far(rig.activations<2>({2, 128}));
    rig.run(MergeRows{floats(256), merged});
    rig.run(MixSnapshots{.residual = floats(128),
                         .delta = merged,
                         .snapshots = Activations<2>(floats(256)).split_heads(2).as<float>(),
                         .count = 2,
                         .score_gain = gain,
                         .score_weight = gain,
                         .gain = gain,
                         .out = rows});
    rig.run(Gate{rows.split_heads(1), merged.split_heads(1), GateFunction::kSilu, gain});
    far.bring_back();
    return {rig.read("out", out)};
  });
}

// A long call leaves a slot, a log and a checkpoint, and each is then read from far rows.
TEST_P(LargeOffsets, RecurrencesReachFarRowsSlotsAndCheckpoints) {
  const Recurrence layer{{1, 1, 128, 128, kLeastLogDecay}};
  const StateBatch batch({{{50, 50}}}, 48);
  expect_far_like_near(layer.workload(batch), [&](Rig& rig, Random& random, Spreader& far) {
    ShortConv conv = layer.place_conv(rig, batch);
    DeltaRule rule = layer.place_rule(rig, batch);
    std::vector<Buffer> pools;
    for (View<float, 3>* array :
         {&conv.slots, &conv.checkpoints, &rule.slots, &rule.logs, &rule.checkpoints}) {
      const int64_t row = array->stride[0];
      if (far.spreads()) array->stride[0] = kFar;
      array->data = reinterpret_cast<float*>(
          pools.emplace_back(rig.device().allocate(4 * (array->stride[0] + row))).get());
    }
    constexpr PageId kOne{1};
    Results results;
    for (const Sequence& sequence : {Sequence{0, 50, 50, 0, {kOne, kReservedPage, 0, 48}},
                                     {0, 2, 52, 0, {kOne, kReservedPage, 48, 48}},
                                     {0, 2, 50, 0, {kOne, kOne, 48, 48}}}) {
      const std::vector<float> inputs = random.normals(sequence.tokens * layer.input_width());
      layer.feed(rig, inputs, conv);
      layer.feed(rig, inputs, rule);
      const Activations<3> out = rule.out;
      if (sequence.tokens == 2) {
        conv.in = far(rig.activations<2>(conv.out.shape, random.normals(conv.out.elements())));
        conv.out = far(conv.out);
        rule.out = far(out);
      }
      rule.query = rule.key = rule.value = conv.out.slice(1, 0, 128).split_heads(1);
      conv.sequences = rule.sequences = {.rows = rig.list<Sequence>({sequence}),
                                         .max_tokens = sequence.tokens,
                                         .checkpoints = rig.list<PageId>({kOne}),
                                         .page_size = 48};
      rig.run(conv);
      rig.run(rule);
      far.bring_back();
      results.push_back(rig.read("out", out));
    }
    return results;
  });
}

TEST_P(LargeOffsets, SamplingReachesFarLogits) {
  Workload workload = workload_of(2);
  workload.max_logit_rows = 2;
  expect_far_like_near(workload, [](Rig& rig, Random& random, Spreader& far) -> Results {
    const View<float, 2> logits = far(rig.floats<2>({2, 128}, random.normals(256)));
    const Sample sample{.logits = logits,
                        .rows = rig.list<SamplingRow>(
                            {{.request_index = 0}, {.request_index = 1, .temperature = 1}}),
                        .last_sampled_tokens = rig.integers<1>({2}),
                        .out = rig.integers<1>({2})};
    const Logprobs scores{logits,
                          rig.list<LogprobQuery>({{1, TokenRef::known(7)}}),
                          sample.last_sampled_tokens,
                          rig.floats<1>({1}),
                          rig.integers<2>({2, 3}),
                          rig.floats<2>({2, 3}, {}, Strides::kDense)};
    rig.run(sample);
    rig.run(scores);
    return {rig.read("tokens", sample.out), rig.read("answers", scores.answers),
            rig.read("top", scores.top_logprobs)};
  });
}

TEST_P(LargeOffsets, ASmallMoeCallEndsAsItsLastTokensAlone) {
  expect_last_tokens_as_alone({4, 256, 128, WeightFormat::kBlockFp8}, 200);
}

// The experts' rows have 3.2 billion elements, and their weights 7.5 billion.
TEST_P(LargeOffsets, AMoeCallOf56000TokensAtR1sSizeEndsAsItsLastTokensAlone) {
  if (open(workload_of(1))->device().description().find("emulated") != std::string::npos) {
    GTEST_SKIP() << "this size needs a real GPU";
  }
  expect_last_tokens_as_alone({256, 7168, 2048, WeightFormat::kBlockFp8}, 56'000);
}

}  // namespace
}  // namespace shoal::conformance
