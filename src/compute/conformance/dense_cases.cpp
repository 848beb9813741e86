#include <cmath>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

constexpr WeightFormat kInt8 = WeightFormat::kInt8;
constexpr WeightFormat kInt4 = WeightFormat::kInt4;
constexpr WeightFormat kMxfp4 = WeightFormat::kMxfp4;
constexpr WeightFormat kNvfp4 = WeightFormat::kNvfp4;
constexpr WeightFormat kRowFp8 = WeightFormat::kRowFp8;

void embed_copies_rows_and_records_tokens(Trial& trial) {
  const Batch batch({{40, 50}, kPadding, {1, 4}, {3, 3}, kPadding}, 16);
  for (const auto [vocab, hidden] : {Shape<2>{131, 37}, {1000, 1024}}) {
    Workload workload = batch.workload();
    workload.vocab = vocab;
    workload.hidden = hidden;
    trial.expect_like_reference(workload,
                                [&](Rig& rig) { return embed(rig, batch, vocab, hidden); });
  }
}

// Those that a GGUF file may mix.
std::vector<WeightFormat> gguf_formats() {
  std::vector<WeightFormat> formats{WeightFormat::kF16, WeightFormat::kF32, kMxfp4};
  for (const FormatRow& row : kWeightFormats) {
    if (is_blocked(row.format)) formats.push_back(row.format);
  }
  return formats;
}

void embed_decodes_a_quantised_table(Trial& trial) {
  const Batch batch({{9, 20}, kPadding, {1, 4}}, 16);
  for (const WeightFormat format : gguf_formats()) {
    trial.describe(std::string(format_name(format)));
    Workload workload = batch.workload();
    workload.vocab = 131;
    workload.hidden = 320;
    trial.expect_like_reference(workload, [&](Rig& rig) {
      Results results = embed(rig, batch, workload.vocab, workload.hidden, 0, format);
      if (trial.on_gpu() && !has_scales(format)) results[0].variance = rounding(DType::kBF16);
      return results;
    });
  }
}

void embed_fills_every_stream_and_resolves_tokens(Trial& trial) {
  const WindowBatch batch({{7, 50}, kPadding, {1, 4}, {3, 3}}, 16, 8);
  for (const auto [streams, hidden] : {Shape<2>{3, 37}, {4, 1024}}) {
    Workload workload = batch.workload();
    workload.hidden = hidden;
    workload.streams = streams;
    trial.expect_like_reference(
        workload, [&](Rig& rig) { return embed(rig, batch, workload.vocab, hidden, streams); });
  }
}

void embed_only_records_without_a_table(Trial& trial) {
  const WindowBatch batch({{7, 50}, kPadding, {1, 4}}, 16, 8);
  trial.expect_like_reference(batch.workload(),
                              [&](Rig& rig) { return embed(rig, batch, 100, 0, 1); });
}

void embed_replays_on_another_batch(Trial& trial) {
  const Batch first({{1, 5}, kPadding, kPadding}, 16, 12);
  const Batch second({{1, 40}, {1, 17}, {1, 1}}, 16, 12);
  trial.expect_replay_like_reference(
      second.workload(), [&](Rig& rig) { return embed(rig, first, 128, 128); },
      [&](Rig& rig) { return embed(rig, second, 128, 128); });
}

void add_norm_updates_the_residual_and_normalises_it(Trial& trial) {
  for (const auto [tokens, hidden] : {Shape<2>{1, 37}, {5, 576}, {9, 7168}}) {
    for (const bool with_delta : {false, true}) {
      trial.describe(fmt::format("{} x {}, delta {}", tokens, hidden, with_delta));
      Workload workload = workload_of(tokens);
      workload.hidden = hidden;
      trial.expect_like_reference(
          workload, [&](Rig& rig) { return add_norm(rig, tokens, hidden, with_delta); });
    }
  }
}

void rms_norm_treats_each_group_alone(Trial& trial) {
  for (const Shape<3> shape : {Shape<3>{5, 3, 21}, {9, 32, 128}, {4, 1, 1536}, {1, 9, 64}}) {
    trial.describe(fmt::format("{} x {} x {}", shape[0], shape[1], shape[2]));
    Workload workload = workload_of(shape[0]);
    workload.hidden = shape[2];
    trial.expect_like_reference(workload, [&](Rig& rig) { return rms_norm(rig, shape); });
  }
}

void gate_scales_each_value_or_each_group(Trial& trial) {
  constexpr GateFunction kSigmoid = GateFunction::kSigmoid;
  for (const GateWorkload& call : {GateWorkload{3, 21, GateFunction::kSilu, true},
                                   {3, 21, kSigmoid, false, true},
                                   {32, 128, GateFunction::kSilu, true},
                                   {5, 128, kSigmoid, true},
                                   {4, 256, kSigmoid},
                                   {1, 1536, kSigmoid},
                                   {1, 2048, kSigmoid, false, true}}) {
    for (const int64_t tokens : {1, 9}) {
      trial.describe(fmt::format("{} x {} x {}", tokens, call.groups, call.width));
      trial.expect_like_reference(workload_with(tokens, call),
                                  [&](Rig& rig) { return gate(rig, tokens, call); });
    }
  }
}

void merge_rows_writes_or_adds_the_mean_of_their_parts(Trial& trial) {
  for (const MergeWorkload& call : {MergeWorkload{3, 37},
                                    {3, 37, true},
                                    {4, 4096},
                                    {1, 1096},
                                    {1, 7168, true},
                                    {4, 256, true}}) {
    trial.describe(fmt::format("{} x {}, adds {}", call.parts, call.width, call.adds));
    trial.expect_like_reference(workload_with(5, call),
                                [&](Rig& rig) { return merge_rows(rig, 5, call); });
  }
}

void merge_rows_can_repeat_one_row_in_fp32(Trial& trial) {
  trial.expect_like_reference(workload_with(5, MergeWorkload{1, 1096}), [](Rig& rig) {
    const auto row = rig.floats<1>({1096}, Random(3).normals(1096));
    const MergeRows op{{row.data, Extents<2>{{5, 1096}, {0, 1}}}, rig.floats<2>({5, 1096})};
    rig.run(op);
    return Results{rig.read("out", op.out, summing(1))};
  });
}

void widen_logits_puts_each_at_its_token(Trial& trial) {
  trial.expect_like_reference(workload_of(3), [](Rig& rig) { return widen_logits(rig, 1001); });
}

void gather_rows_copies_in_any_order(Trial& trial) {
  for (const int64_t width : {37, 7168}) {
    Workload workload = workload_of(9);
    workload.hidden = width;
    const auto gather = [&](const std::vector<int32_t>& indices) {
      return [=](Rig& rig) { return gather_rows(rig, width, indices); };
    };
    trial.expect_like_reference(workload, gather({8, 0, 3, 3, 7, 1}));
    trial.expect_replay_like_reference(workload, gather({0, 1, 2, 3, 4, 5}),
                                       gather({8, 0, 3, 3, 7, 1}));
  }
}

// Multiplies by one matrix for each number of rows, with a bias every other time.
Results linear(Rig& rig, const MatrixShape& shape, const std::vector<int64_t>& row_counts) {
  Random random(5);
  const Matrix* weight = rig.random_weights(shape, random);
  Results results;
  for (const int64_t tokens : row_counts) {
    Linear op{.in = rig.activations<2>({tokens, shape.columns},
                                       rows_with_faults(random, tokens, shape.columns)),
              .weight = weight,
              .out = rig.activations<2>({tokens, shape.rows()})};
    if (results.size() % 2 == 1) op.bias = rig.list(random.normals(shape.rows(), 0.5F));
    rig.run(op);
    results.push_back(
        rig.read(fmt::format("{} rows", tokens), op.out, rig.precision().gemm(shape)));
  }
  return results;
}

void linear_takes_any_shape_and_number_of_rows(Trial& trial) {
  for (const MatrixShape& shape : {MatrixShape{{67}, 37, kBf16},
                                   {{1, 70, 131}, 259, kBf16},
                                   {{67}, 37, kFp8},
                                   {{130, 3, 65}, 259, kFp8},
                                   {{200, 72}, 272, kBf16},
                                   {{200, 72}, 272, kFp8},
                                   {{256, 128}, 1024, kBf16},
                                   {{128, 576}, 512, kFp8},
                                   {{67}, 37, kInt8},
                                   {{130, 3, 65}, 259, kInt8},
                                   {{67}, 5, kInt4},
                                   {{130, 3, 65}, 291, kInt4},
                                   {{128, 64}, 256, kInt4},
                                   {{130, 3, 65}, 291, kMxfp4},
                                   {{128, 64}, 256, kMxfp4},
                                   {{130, 3, 65}, 291, kNvfp4},
                                   {{128, 64}, 256, kNvfp4},
                                   {{72, 67}, 296, kNvfp4},
                                   {{130, 3, 65}, 259, kRowFp8},
                                   {{128, 64}, 256, kRowFp8},
                                   {{130, 3, 65}, 259, WeightFormat::kTileFp8},
                                   {{96, 160}, 288, WeightFormat::kTileFp8}}) {
    trial.describe(
        fmt::format("{} x {} {}", shape.rows(), shape.columns, format_name(shape.format)));
    trial.expect_like_reference(workload_with(70, shape), [&](Rig& rig) {
      return linear(rig, shape, {70, 1, 2, 3, 4, 5, 6, 7, 17, 33});
    });
  }
}

// The last block is partial, and has an odd number of groups.
void linear_takes_every_format_of_gguf(Trial& trial) {
  for (const WeightFormat format : gguf_formats()) {
    const MatrixShape shape{{72}, 352, format};
    trial.describe(std::string(format_name(format)));
    trial.expect_like_reference(workload_with(17, shape),
                                [&](Rig& rig) { return linear(rig, shape, {17, 1, 2, 3, 4}); });
  }
}

void linear_takes_parts_in_several_formats(Trial& trial) {
  for (const MatrixShape& shape :
       {MatrixShape{{128, 64, 64},
                    512,
                    WeightFormat::kQ4K,
                    {WeightFormat::kQ4K, WeightFormat::kQ4K, WeightFormat::kQ6K}},
        {{72, 8, 64, 16},
         256,
         WeightFormat::kQ80,
         {WeightFormat::kQ80, WeightFormat::kBF16, WeightFormat::kMxfp4, WeightFormat::kF32}},
        {{67, 3}, 37, WeightFormat::kF16, {WeightFormat::kF16, WeightFormat::kQ51}}}) {
    trial.describe(fmt::format("{} x {}", shape.rows(), shape.columns));
    trial.expect_like_reference(workload_with(9, shape),
                                [&](Rig& rig) { return linear(rig, shape, {9, 1}); });
  }
}

void linear_takes_more_rows_than_any_tile(Trial& trial) {
  for (const MatrixShape& shape : {MatrixShape{{72}, 144, kBf16},
                                   {{72}, 144, kFp8},
                                   {{72}, 144, kInt4},
                                   {{72}, 144, kRowFp8}}) {
    trial.expect_like_reference(workload_with(1300, shape),
                                [&](Rig& rig) { return linear(rig, shape, {257, 1300}); });
  }
}

void linear_takes_a_narrow_matrix_with_long_rows(Trial& trial) {
  for (const MatrixShape& shape :
       {MatrixShape{{72}, 1096, kBf16}, {{72}, 2192, kFp8}, {{72}, 2208, kMxfp4}}) {
    trial.expect_like_reference(workload_with(130, shape),
                                [&](Rig& rig) { return linear(rig, shape, {1, 19, 130}); });
  }
}

// BF16 activations need no further rounding, so this shows that an output is truly FP32.
double fp32_output_variance(const Precision& precision, int64_t columns) {
  return precision.operand != precision.activation ? precision.gemm(columns) : summing(columns);
}

void linear_writes_fp32_logits_of_any_vocabulary(Trial& trial) {
  for (const auto [tokens, vocab] : {Shape<2>{1, 1003}, {19, 1003}, {19, 2048}}) {
    Workload workload = workload_of(tokens);
    workload.max_logit_rows = tokens;
    workload.vocab = vocab;
    const int64_t hidden = workload.hidden;
    trial.expect_like_reference(workload, [&](Rig& rig) -> Results {
      Random random(6);
      const Linear op{.in = rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden)),
                      .weight = rig.random_weights(MatrixShape{{vocab}, hidden}, random),
                      .out = rig.floats<2>({tokens, vocab}, {}, Strides::kDense)};
      rig.run(op);
      return {rig.read("logits", op.out, fp32_output_variance(rig.precision(), hidden))};
    });
  }
}

// One value a token, or one or two a head.
void linear_writes_fp32_from_a_matrix_of_very_few_rows(Trial& trial) {
  for (const MatrixShape& shape :
       {MatrixShape{{1}, 2048}, {{3}, 256}, {{2, 2}, 256}, {{12, 12}, 1024}}) {
    trial.describe(fmt::format("{} x {}", shape.rows(), shape.columns));
    Workload workload = workload_with(70, shape);
    workload.fp32_matrices = {shape};
    trial.expect_like_reference(workload, [&](Rig& rig) {
      Random random(8);
      const Matrix* weight = rig.random_weights(shape, random);
      Result all{"out", {}, 0, DType::kF32, fp32_output_variance(rig.precision(), shape.columns)};
      for (const int64_t tokens : {1, 5, 70}) {
        const Linear op{.in = rig.activations<2>({tokens, shape.columns},
                                                 random.normals(tokens * shape.columns)),
                        .weight = weight,
                        .out = rig.floats<2>({tokens, shape.rows()}, {}, Strides::kDense)};
        rig.run(op);
        std::ranges::copy(rig.read("out", op.out).values, std::back_inserter(all.values));
      }
      all.width = std::ssize(all.values);  // So short a row does not tell how large values are.
      return Results{all};
    });
  }
}

// As it does when it serves several attention groups.
void the_output_head_takes_more_rows_than_a_step_has(Trial& trial) {
  const Workload workload = workload_of(5);
  const MatrixShape head{{workload.vocab}, workload.hidden};
  trial.expect_like_reference(workload, [&](Rig& rig) { return linear(rig, head, {6, 40}); });
}

void packing_rounds_wider_sources_to_bf16(Trial& trial) {
  const MatrixShape shape{{72, 136, 8}, 136, kBf16};
  trial.expect_like_reference(workload_with(3, shape), [&](Rig& rig) -> Results {
    Random random(7);
    const HostMatrix parts[] = {{random, 72, 136, DType::kF32},
                                {random, 136, 136, DType::kF16},
                                {random, 8, 136, DType::kBF16}};
    const Linear op{.in = rig.activations<2>({3, 136}, random.normals(3 * shape.columns)),
                    .weight = rig.pack(shape, parts),
                    .out = rig.activations<2>({3, shape.rows()})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().gemm(136) + rounding(DType::kBF16))};
  });
}

// The first number of rows is the largest.
void expect_feed_forward(Trial& trial, const FfnShape& shape,
                         const std::vector<int64_t>& row_counts) {
  trial.describe(fmt::format("{} x {} {}", shape.hidden, shape.width, format_name(shape.format)));
  Workload workload = workload_of(row_counts[0]);
  workload.dense_ffns = {shape};
  trial.expect_like_reference(workload, [&](Rig& rig) {
    Random random(9);
    const Ffns* weights = rig.random_weights(shape, random);
    Results results;
    for (const int64_t tokens : row_counts) {
      const Shape<2> rows{tokens, shape.hidden};
      std::vector<float> in = rows_with_faults(random, tokens, shape.hidden);
      // SiTU makes an infinity finite, unless the row was quantised.
      if (shape.glu.gate_bound > 0) std::ranges::replace(in, kInfinity, 0.0F);
      const FeedForward op{rig.activations<2>(rows, in), weights, rig.activations<2>(rows)};
      rig.run(op);
      results.push_back(
          rig.read(fmt::format("{} rows", tokens), op.out, rig.precision().ffn(shape)));
    }
    return results;
  });
}

void feed_forward_takes_any_shape_and_number_of_rows(Trial& trial) {
  const std::vector<int64_t> few{40, 1, 3, 9};
  for (const auto& [shape, row_counts] : {std::pair{FfnShape{1, 37, 67, kBf16}, few},
                                          {{1, 131, 259, kFp8}, few},
                                          {{1, 131, 259, kInt8}, few},
                                          {{1, 131, 259, kInt4}, few},
                                          {{1, 131, 259, kMxfp4}, few},
                                          {{1, 256, 128, kNvfp4}, few},
                                          {{1, 144, 208, kRowFp8}, few},
                                          {{1, 160, 288, WeightFormat::kTileFp8}, few},
                                          {{1, 144, 208, kFp8}, few},
                                          {{1, 512, 384, kBf16}, few},
                                          {{1, 512, 384, kFp8}, few},
                                          {{1, 64, 72, kBf16}, {1100}}}) {
    expect_feed_forward(trial, shape, row_counts);
  }
}

void feed_forward_takes_parts_in_several_formats(Trial& trial) {
  for (const FfnShape& shape :
       {FfnShape{1, 256, 256, WeightFormat::kQ4K, {}, {}, WeightFormat::kQ6K},
        {1, 256, 96, WeightFormat::kQ2K, {}, WeightFormat::kIq4Xs, WeightFormat::kQ50},
        {1, 128, 128, WeightFormat::kBF16, {}, WeightFormat::kQ80, WeightFormat::kF16}}) {
    expect_feed_forward(trial, shape, {9, 1});
  }
}

// A limit of 1 cuts a third of the ups and a sixth of the gates.
void feed_forward_cuts_gates_and_ups_to_its_limit(Trial& trial) {
  for (const FfnShape& shape : {FfnShape{1, 37, 67, kBf16, {.limit = 1}},
                                {1, 128, 128, kBf16, {.limit = 1}},
                                {1, 256, 128, kFp8, {.limit = 1}},
                                {1, 128, 128, kMxfp4, {.limit = 1}}}) {
    expect_feed_forward(trial, shape, {40, 1, 5});
  }
}

void feed_forward_bounds_gates_and_ups_by_situ(Trial& trial) {
  for (const FfnShape& shape : {FfnShape{1, 37, 67, kBf16, kSitu},
                                {1, 128, 128, kBf16, kSitu},
                                {1, 256, 128, kFp8, kSitu}}) {
    expect_feed_forward(trial, shape, {40, 1, 5});
  }
}

void feed_forward_takes_gates_that_overflow_exp(Trial& trial) {
  const FfnShape shape{1, 128, 256, kBf16};
  Workload workload = workload_of(2);
  workload.dense_ffns = {shape};
  trial.expect_like_reference(workload, [&](Rig& rig) -> Results {
    Random random(10);
    const FeedForward op{rig.activations<2>({2, 128}, random.normals(256, 1000)),
                         rig.random_weights(shape, random), rig.activations<2>({2, 128})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().ffn(shape))};
  });
}

void norms_round_their_rows_for_fp8_weights(Trial& trial) {
  Workload workload = workload_of(3);
  workload.hidden = 1536;
  trial.expect_like_reference(workload,
                              [&](Rig& rig) { return rounded_norms(rig, workload.hidden); });
}

}  // namespace

std::vector<float> rows_with_faults(Random& random, int64_t rows, int64_t width) {
  std::vector<float> values = random.normals(rows * width);
  if (rows >= 4) {
    values[width + random.below(width)] = kNan;
    values[2 * width + random.below(width)] = kInfinity;
  }
  return values;
}

RoundedOutput::RoundedOutput(Rig& rig, const Shape<2>& shape)
    : rig_(rig),
      rounds_(rig.device().sizing().quantizes_activations()),
      codes_(rig.typed<2>(DType::kFp8, shape)),
      scales_(rig.floats<2>({shape[0], ceil_div(shape[1], kFp8Block)}, {}, Strides::kDense)) {}

RoundedRows RoundedOutput::rows() const {
  return rounds_ ? RoundedRows{codes_.as<Fp8>(), scales_} : RoundedRows{};
}

Result RoundedOutput::read(const Activations<2>& plain, double variance) const {
  variance += rounding(rig_.precision().activation) + kFp8SubnormalVariance;
  Result result = rig_.read("rounded rows", rounds_ ? codes_ : plain, variance);
  const std::vector<float> factors = rig_.read("scales", scales_).values;
  for (int64_t i = 0; rounds_ && i < codes_.elements(); ++i) {
    result.values[i] *= factors[i / result.width * scales_.shape[1] + i % result.width / kFp8Block];
  }
  return result;
}

Workload workload_with(int64_t tokens, const MatrixShape& shape) {
  Workload workload = workload_of(tokens);
  workload.matrices = {shape};
  return workload;
}

Results embed(Rig& rig, const Batch& batch, int64_t vocab, int64_t hidden, int64_t streams,
              WeightFormat format) {
  Random random(1);
  const Matrix* table =
      hidden > 0 ? rig.random_weights(MatrixShape{{vocab}, hidden, format}, random) : nullptr;
  std::vector<StepToken> tokens = batch.tokens;
  for (StepToken& token : tokens) {
    if (token.is_padding()) continue;
    token.token = token.position % 3 == 0 ? TokenRef::last_sampled(token.position % 2)
                                          : TokenRef::known(random.below(vocab));
  }
  Embed op{.tokens = rig.list(tokens),
           .last_sampled_tokens = rig.list<TokenId>({static_cast<TokenId>(vocab - 1), 7}),
           .table = table,
           .token_pool = rig.integers<2>({batch.pages, batch.page_size})};
  if (table != nullptr) {
    op.residual = rig.floats<2>({batch.rows(), std::max<int64_t>(streams, 1) * hidden}, {},
                                streams > 0 ? Strides::kDense : Strides::kGaps);
  }
  if (streams > 0) op.resolved = rig.list(std::vector<StepToken>(batch.rows(), {{}, -1, -1, -1}));
  rig.run(op);
  Results results{rig.read("token pool", op.token_pool)};
  if (table != nullptr) results.insert(results.begin(), rig.read("residual", op.residual));
  if (streams == 0) return results;
  Result& resolved = results.emplace_back("resolved tokens", std::vector<float>{}, 5);
  constexpr TokenId kUnresolved[] = {-1, -1};
  for (const auto& [token, position, slot, window_slot, adapter] : rig.fetch(op.resolved)) {
    for (const int64_t field : {int64_t{token.resolve(kUnresolved)}, int64_t{position}, slot,
                                window_slot, int64_t{adapter}}) {
      resolved.values.push_back(static_cast<float>(field));
    }
  }
  return results;
}

Results add_norm(Rig& rig, int64_t tokens, int64_t hidden, bool with_delta) {
  Random random(2);
  AddNorm op{.residual = rig.floats<2>({tokens, hidden}, rows_with_faults(random, tokens, hidden)),
             .gain = rig.list(random.normals(hidden, 0.2F, 1)),
             .epsilon = 0.25F,
             .out = rig.activations<2>({tokens, hidden})};
  if (with_delta) op.delta = rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden));
  rig.run(op);
  return {rig.read("residual", op.residual), rig.read("out", op.out, summing(hidden))};
}

Results rms_norm(Rig& rig, const Shape<3>& shape) {
  const auto [tokens, groups, width] = shape;
  Random random(3);
  const RmsNorm op{rig.activations<3>(shape, rows_with_faults(random, tokens * groups, width)),
                   rig.list(random.normals(width, 0.2F, 1)), 0.25F};
  rig.run(op);
  return {rig.read("values", op.values, summing(width))};
}

Workload workload_with(int64_t tokens, const GateWorkload& call) {
  Workload workload = workload_of(tokens);
  workload.gates = {call};
  return workload;
}

Results gate(Rig& rig, int64_t tokens, const GateWorkload& call) {
  Random random(12);
  const Shape<3> shape{tokens, call.groups, call.width};
  Gate op{.values =
              rig.activations<3>(shape, rows_with_faults(random, tokens * call.groups, call.width)),
          .function = call.function,
          .epsilon = 0.25F};
  if (call.one_gate) {
    op.gates = rig.floats<3>({tokens, call.groups, 1}, random.normals(tokens * call.groups, 2));
  } else {
    // Some of the last group's overflow exp(). Each group lies after as many unused values.
    std::vector<float> gates = random.normals(2 * op.values.elements(), 2);
    for (float& value : std::span(gates).last(call.width)) value *= 30;
    gates[call.width] = kNan;
    op.gates = rig.activations<3>({tokens, call.groups, 2 * call.width}, gates)
                   .slice(2, call.width, call.width);
  }
  if (call.norms) op.gain = rig.list(random.normals(call.width, 0.2F, 1));
  rig.run(op);
  // exp()'s argument is rounded, and may be as large as 8.
  return {rig.read("values", op.values, 8 * 8 * summing(1) + summing(call.norms ? call.width : 0))};
}

Workload workload_with(int64_t tokens, const MergeWorkload& call) {
  Workload workload = workload_of(tokens);
  workload.merges = {call};
  return workload;
}

Results merge_rows(Rig& rig, int64_t tokens, const MergeWorkload& call) {
  Random random(13);
  const Shape<2> shape{tokens, call.width};
  const int64_t width = call.parts * call.width;
  const MergeRows op{rig.floats<2>({tokens, width}, rows_with_faults(random, tokens, width)),
                     call.adds ? rig.floats<2>(shape, random.normals(tokens * call.width))
                               : rig.activations<2>(shape),
                     call.adds};
  rig.run(op);
  return {rig.read("out", op.out, summing(call.parts + 1))};
}

Results widen_logits(Rig& rig, int64_t vocab) {
  const int64_t drafted = ceil_div(vocab, 3);
  std::vector<int32_t> places(vocab, -1);
  for (int64_t i = 0; i < drafted; ++i) places[3 * i] = static_cast<int32_t>(drafted - 1 - i);
  const WidenLogits op{rig.floats<2>({3, drafted}, Random(5).normals(3 * drafted)),
                       rig.list(places), rig.floats<2>({3, vocab})};
  rig.run(op);
  return {rig.read("out", op.out)};
}

Results rounded_norms(Rig& rig, int64_t width) {
  const Shape<2> shape{3, width};
  Random random(11);
  const std::vector<float> values = random.normals(3 * width);
  const View<float, 1> gain = rig.list(random.normals(width, 0.2F, 1));
  Results results;
  for (const bool in_place : {false, true}) {
    const Activations<2> out = rig.activations<2>(shape, values);
    const RoundedOutput rounded(rig, shape);
    if (in_place) {
      rig.run(RmsNorm{out.split_heads(1), gain, 0.25F, rounded.rows()});
    } else {
      rig.run(AddNorm{rig.floats<2>(shape, values), {}, gain, 0.25F, out, rounded.rows()});
    }
    results.push_back(rounded.read(out, summing(width)));
  }
  return results;
}

Results gather_rows(Rig& rig, int64_t width, const std::vector<int32_t>& indices) {
  const GatherRows op{rig.activations<2>({9, width}, Random(4).normals(9 * width)),
                      rig.list(indices), rig.activations<2>({std::ssize(indices), width})};
  rig.run(op);
  return {rig.read("out", op.out)};
}

std::vector<Case> dense_cases() {
  return {SHOAL_CASE(embed_copies_rows_and_records_tokens),
          SHOAL_CASE(embed_decodes_a_quantised_table),
          SHOAL_CASE(embed_fills_every_stream_and_resolves_tokens),
          SHOAL_CASE(embed_only_records_without_a_table),
          SHOAL_CASE(embed_replays_on_another_batch),
          SHOAL_CASE(add_norm_updates_the_residual_and_normalises_it),
          SHOAL_CASE(rms_norm_treats_each_group_alone),
          SHOAL_CASE(gate_scales_each_value_or_each_group),
          SHOAL_CASE(merge_rows_writes_or_adds_the_mean_of_their_parts),
          SHOAL_CASE(merge_rows_can_repeat_one_row_in_fp32),
          SHOAL_CASE(widen_logits_puts_each_at_its_token),
          SHOAL_CASE(gather_rows_copies_in_any_order),
          SHOAL_CASE(linear_takes_any_shape_and_number_of_rows),
          SHOAL_CASE(linear_takes_every_format_of_gguf),
          SHOAL_CASE(linear_takes_parts_in_several_formats),
          SHOAL_CASE(linear_takes_more_rows_than_any_tile),
          SHOAL_CASE(linear_takes_a_narrow_matrix_with_long_rows),
          SHOAL_CASE(linear_writes_fp32_logits_of_any_vocabulary),
          SHOAL_CASE(linear_writes_fp32_from_a_matrix_of_very_few_rows),
          SHOAL_CASE(the_output_head_takes_more_rows_than_a_step_has),
          SHOAL_CASE(packing_rounds_wider_sources_to_bf16),
          SHOAL_CASE(feed_forward_takes_any_shape_and_number_of_rows),
          SHOAL_CASE(feed_forward_takes_parts_in_several_formats),
          SHOAL_CASE(feed_forward_cuts_gates_and_ups_to_its_limit),
          SHOAL_CASE(feed_forward_bounds_gates_and_ups_by_situ),
          SHOAL_CASE(feed_forward_takes_gates_that_overflow_exp),
          SHOAL_CASE(norms_round_their_rows_for_fp8_weights)};
}

}  // namespace shoal::conformance
