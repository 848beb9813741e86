// The ops of hybrid models: Qwen3.5-397B, GLM-5.3-Flash and Kimi-K3, and DeepSeek-V4.1's n-grams.

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "bench/gpu/batch.h"
#include "bench/gpu/sections.h"

namespace shoal::bench {
namespace {

constexpr int64_t kHeadWidth = 128;

// A table in host memory, whose bytes are all one valid code and scale.
class NgramRows {
 public:
  static constexpr int64_t kHashes = 24;
  static constexpr int64_t kWidth = 256;

  NgramRows(Device& device, int64_t rows_each) : rows_(kHashes * rows_each) {
    for (int64_t hash = 0; hash <= kHashes; ++hash) hashing_.starts[hash] = hash * rows_each;
    memory_.assign(rows_ * (kWidth + kWidth / kNgramScaleRun), std::byte{0x70});
    mapped_ = device.map_host(memory_.data(), std::ssize(memory_));
  }

  // For one sequence, each of whose tokens is a class of its own.
  LookUpNgrams look_up(Arrays& arrays, int64_t tokens) const {
    std::vector<int32_t> numbers(tokens);
    std::iota(numbers.begin(), numbers.end(), 0);
    const View<const int32_t, 1> own = arrays.list(numbers);
    const auto count = static_cast<int32_t>(tokens);
    const std::byte* scales = mapped_.get() + rows_ * kWidth;
    return {{arrays.list<Sequence>({{0, count, count, 0}}), arrays.list<PageId>({PageId{0}})},
            {own.data, {1, tokens}},
            hashing_,
            {{reinterpret_cast<const Fp8*>(mapped_.get()), {rows_, kWidth}},
             {reinterpret_cast<const uint8_t*>(scales), {rows_, kWidth / kNgramScaleRun}},
             own},
            arrays.zeros<3>(DType::kBF16, {tokens, kHashes, kWidth})};
  }

 private:
  int64_t rows_;
  NgramHashing hashing_{4, 8, 0, {1'000'003, 7'777'777'777, 99'991, 123'456'789'011}};
  std::vector<std::byte> memory_;
  Buffer mapped_;
};

// Sequence s has slot s + 1, and has come as far as earlier steps would have settled it.
Sequences place_with_slots(Arrays& arrays, const Batch& batch) {
  std::vector<Sequence> all = batch.sequences();
  for (int32_t index = 0; index < std::ssize(all); ++index) {
    Sequence& sequence = all[index];
    const int64_t first = sequence.length - sequence.tokens;
    const int64_t last_sure = sequence.tokens <= kMostOpenTokens ? first : sequence.length - 1;
    sequence.state = {.slot = slot_of_request(index),
                      .from = static_cast<int32_t>(settled_position(first - 1)),
                      .to = static_cast<int32_t>(settled_position(last_sure))};
  }
  Sequences placed = batch.place(arrays);
  placed.rows = arrays.list(all);
  placed.checkpoints = arrays.list(std::vector(batch.pages(), kReservedPage));
  placed.page_size = batch.page_size;
  return placed;
}

// Its sequences stand at every place in a block alike.
Batch staggered(int64_t sequences, int64_t tokens) {
  Batch batch{fmt::format("{} x {} tokens", sequences, tokens), {}, tokens};
  for (int64_t i = 0; i < sequences; ++i) batch.lengths.push_back(72 + tokens + i % kStateBlock);
  return batch;
}

View<float, 3> random_states(Arrays& arrays, int64_t count, int64_t rows, int64_t width) {
  return arrays.random<3>(DType::kF32, {count, rows, width}).as<float>();
}

void time_short_conv(const Stopwatch& watch, Device& device, const Batch& batch, int64_t channels) {
  Arrays arrays(device);
  const int64_t sequences = std::ssize(batch.lengths);
  const ShortConv op{arrays.random<2>(DType::kBF16, {batch.rows(), channels}),
                     arrays.floats(kConvTaps, channels),
                     place_with_slots(arrays, batch),
                     random_states(arrays, sequences + 1, kRecentInputs, channels),
                     random_states(arrays, 1, kConvTaps - 1, channels),
                     arrays.zeros<2>(DType::kBF16, {batch.rows(), channels})};
  const auto seconds = watch.time(device, 1, [&](int64_t /*copy*/) { device.ops().run(op); });
  arrays.require_result(op.out);
  const int64_t kept = kConvTaps - 1 + std::min(batch.tokens, kRecentInputs);
  watch.print(fmt::format("convolution, {} channels, {}", channels, batch.name),
              {4 * channels * (batch.rows() + sequences * kept)}, seconds);
}

// The bytes count one read of each state, and the FLOPS are those of the plain recurrence.
void time_delta_rule(const Stopwatch& watch, Device& device, const Batch& batch,
                     const DeltaWorkload& call) {
  constexpr int64_t kState = kHeadWidth * kHeadWidth;
  Arrays arrays(device);
  const int64_t sequences = std::ssize(batch.lengths);
  const int64_t rows = batch.rows();
  const auto heads = [&](int64_t count) {
    return arrays.random<3>(DType::kBF16, {rows, count, kHeadWidth});
  };
  DeltaRule op{.query = heads(call.key_heads),
               .key = heads(call.key_heads),
               .value = heads(call.heads),
               .decays = random_states(arrays, rows, call.heads, call.decays()),
               .strengths = arrays.floats(rows, call.heads),
               .bias = arrays.list(std::vector(call.heads * call.decays(), -3.0F)),
               .log_rates = arrays.list(std::vector(call.heads, 0.0F)),
               .lower_bound = call.lower_bound,
               .sequences = place_with_slots(arrays, batch),
               .checkpoints = random_states(arrays, 1, call.heads, kState),
               .out = heads(call.heads)};
  const int64_t states = 4 * sequences * call.heads * kState;
  const int64_t copies = watch.cold_copies(states);
  const int64_t slots = sequences + 1;
  const View<float, 3> all_slots = random_states(arrays, copies * slots, call.heads, kState);
  // Entries are short keys, and decays that let no state grow.
  const int64_t entry = call.heads * call.log_width();
  const View<float, 3> all_logs(
      arrays.list(std::vector(copies * slots * kLoggedPositions * entry, 0.05F)).data,
      {copies * slots, kLoggedPositions, entry});
  const auto seconds = watch.time(device, copies, [&](int64_t copy) {
    op.slots = all_slots.rows(copy * slots, slots);
    op.logs = all_logs.rows(copy * slots, slots);
    device.ops().run(op);
  });
  arrays.require_result(op.out);
  watch.print(fmt::format("{}, {} heads, {}", call.lower_bound < 0 ? "KDA" : "Gated DeltaNet",
                          call.heads, batch.name),
              {states + 2 * (rows * call.channels() + op.out.elements()) + 4 * op.decays.elements(),
               6 * rows * call.heads * kState},
              seconds);
}

void time_key_groups(const Stopwatch& watch, const Batch& batch, bool fp8) {
  constexpr int64_t kHeads = 8;
  constexpr int64_t kGroup = 4;
  constexpr Fp8Entry kEntry = Fp8Entry::mla(512, 0);
  const int64_t top_k = watch.options().size(512, 16);
  const auto device = watch.options().open_device();
  device->reserve({.max_tokens = batch.rows(),
                   .max_length = batch.longest(),
                   .mla = {MlaWorkload{{kHeads, 512, 256, 256}, 0, batch.rows(), top_k, kGroup}},
                   .fp8_cache = fp8});
  Arrays arrays(*device);
  const int64_t bytes =
      batch.keys(batch.tokens * top_k * kGroup) * (fp8 ? kEntry.bytes() : 2 * kEntry.values());
  const int64_t copies = watch.cold_copies(bytes);
  const KvLayer caches = arrays.cache(kEntry, copies * batch.pages(), batch.page_size, fp8);
  const std::array shape{batch.rows(), kHeads, kEntry.width};
  MlaDecode op{.query = arrays.random<3>(DType::kBF16, shape),
               .sequences = batch.place(arrays),
               .softmax_scale = 0.0625F,
               .out = arrays.zeros<3>(DType::kBF16, shape),
               .selected = batch.spread_selection(arrays, top_k, kGroup),
               .group = kGroup};
  const auto seconds = watch.time(*device, copies, [&](int64_t copy) {
    op.cache = caches.rows(copy * batch.pages(), batch.pages());
    device->ops().run(op);
  });
  arrays.require_result(op.out);
  watch.print(fmt::format("MLA over groups, {}, {}", fp8 ? "FP8" : "BF16", batch.name),
              {bytes + 4 * op.out.elements(), 4 * top_k * kGroup * op.out.elements()}, seconds);
}

void time_slot_pooling(const Stopwatch& watch, const Batch& batch) {
  constexpr int64_t kRatio = 4;
  const auto device = watch.options().open_device();
  Arrays arrays(*device);
  const int64_t sequences = std::ssize(batch.lengths);
  const int64_t entries = batch.page_size / kRatio;
  const PoolKeys op{.values = arrays.floats(batch.rows(), kHeadWidth),
                    .gates = arrays.floats(batch.rows(), kHeadWidth),
                    .bias = arrays.floats(kRatio, kHeadWidth),
                    .gain = arrays.floats(1, kHeadWidth)[0],
                    .epsilon = 1e-6F,
                    .sequences = place_with_slots(arrays, batch),
                    .states = random_states(arrays, sequences + 1, kKeptStates, 2 * kHeadWidth),
                    .index = {arrays.zeros<3>(DType::kFp8, {batch.pages(), entries, kHeadWidth}),
                              arrays.floats(batch.pages(), entries)},
                    .norm_bias = arrays.floats(1, kHeadWidth)[0]};
  watch.print(fmt::format("pooling in slots, {}", batch.name),
              {8 * kHeadWidth * (batch.rows() + 2 * sequences)},
              watch.time(*device, 1, [&](int64_t /*copy*/) { device->ops().run(op); }));
}

}  // namespace

void time_recurrences(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  std::vector<DeltaWorkload> calls{{8, 2, kHeadWidth, kHeadWidth},
                                   {32, 16, kHeadWidth, kHeadWidth},
                                   {6, 6, kHeadWidth, kHeadWidth, kLeastLogDecay},
                                   {12, 12, kHeadWidth, kHeadWidth, kLeastLogDecay}};
  std::vector all{staggered(1, 1),  staggered(16, 1),   staggered(256, 1),
                  staggered(64, 4), staggered(1, 8192), staggered(16, 512)};
  if (options.rehearse) {
    calls = {{1, 1, kHeadWidth, kHeadWidth, kLeastLogDecay}};
    all = {staggered(2, 1), staggered(1, 48)};
  }
  for (const DeltaWorkload& call : calls) {
    const auto device = options.open_device();
    device->reserve({.max_tokens = options.size(8192, 48), .delta = {call}});
    for (const Batch& batch : all) {
      time_short_conv(watch, *device, batch, call.channels());
      time_delta_rule(watch, *device, batch, call);
    }
  }
}

void time_hybrid_attention(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  std::vector all{equal_lengths(1, 8192), equal_lengths(128, 8192), one_long(131072, 63, 4096),
                  chunk_of(8192, 16384)};
  if (options.rehearse) all = {chunk_of(2, 70)};
  for (const Batch& batch : all) {
    for (const bool fp8 : options.cases<bool>({false, true})) {
      for (const GqaWorkload& call :
           options.cases<GqaWorkload>({{4, 1, 256, 192}, {16, 2, 256, 192}})) {
        watch.print(time_gqa(watch, batch, call, fp8));
      }
      time_key_groups(watch, batch, fp8);
    }
    time_slot_pooling(watch, batch);
  }
}

// Their rows have one copy, since a model's come from the kernel before.
void time_hybrid_rows(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  constexpr int64_t kHidden = 7168;
  constexpr int64_t kSnapshots = 8;
  constexpr int64_t kHeads = 12;
  constexpr int64_t kValues = kHeads * kHeadWidth;
  const auto device = options.open_device();
  device->reserve({.max_tokens = 8192});
  const NgramRows table(*device, options.size(160'001, 11));
  for (const int64_t tokens : options.cases<int64_t>({1, 128, 8192})) {
    Arrays arrays(*device);
    const auto time = [&](std::string_view name, int64_t token_bytes, const auto& op) {
      watch.print(fmt::format("{}, {} tokens", name, tokens), {tokens * token_bytes},
                  watch.time(*device, 1, [&](int64_t /*copy*/) { device->ops().run(op); }));
    };
    const auto rows = [&](int64_t width) {
      return arrays.random<2>(DType::kBF16, {tokens, width});
    };
    const View<float, 1> gain = arrays.floats(1, kHidden)[0];
    const MixSnapshots mix{.residual = arrays.floats(tokens, kHidden),
                           .delta = rows(kHidden),
                           .snapshots = random_states(arrays, tokens, kSnapshots, kHidden),
                           .count = kSnapshots,
                           .score_gain = gain,
                           .score_weight = arrays.floats(1, kHidden)[0],
                           .gain = gain,
                           .epsilon = 1e-5F,
                           .out = rows(kHidden)};
    time("a mixture of 8 snapshots", (4 * kSnapshots + 12) * kHidden, mix);
    arrays.require_result(mix.out);

    const Gate gate{rows(kValues).split_heads(kHeads), rows(kValues).split_heads(kHeads),
                    GateFunction::kSilu, gain.rows(0, kHeadWidth), 1e-5F};
    time("norm and gate of 12 heads", 6 * kValues, gate);
    arrays.require_result(gate.values);

    const MergeRows merge{arrays.floats(tokens, 4 * kHidden), mix.out};
    time("the mean of 4 streams", 18 * kHidden, merge);
    arrays.require_result(merge.out);

    time("head scalars in FP32", 2 * kHidden + 4 * kHeads,
         Linear{mix.out,
                arrays.weights(MatrixShape{{kHeads}, kHidden}),
                {},
                arrays.floats(tokens, kHeads)});
    time("decays in FP32", 2 * kHeadWidth + 4 * kValues,
         Linear{rows(kHeadWidth),
                arrays.weights(MatrixShape{{kValues}, kHeadWidth}),
                {},
                arrays.floats(tokens, kValues)});

    // These two have DeepSeek-V4.1's widths.
    constexpr int64_t kStream = 5120;
    const AddNgrams add{
        arrays.floats(tokens, 4 * kStream), rows(4 * kStream),         rows(kStream),
        arrays.floats(4, kStream),          arrays.floats(4, kStream), 1e-5F};
    time("n-grams into 4 streams", 42 * kStream, add);
    const LookUpNgrams look_up = table.look_up(arrays, tokens);
    time("24 rows from host memory", NgramRows::kHashes * NgramRows::kWidth, look_up);
    arrays.require_result(look_up.out);
  }
}

}  // namespace shoal::bench
