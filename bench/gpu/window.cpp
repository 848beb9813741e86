// DeepSeek-V4's attention: its cache writes, and the window with each kind of pooled entries.

#include <fmt/format.h>

#include <algorithm>

#include "bench/gpu/batch.h"
#include "bench/gpu/sections.h"

namespace shoal::bench {
namespace {

constexpr int64_t kWindowTokens = 128;  // A page has as many.
constexpr int64_t kWindowWidth = 512;
constexpr Fp8Entry kWindowEntry = Fp8Entry::mla(448, 64);

std::vector<Batch> window_batches(const GpuOptions& options, std::vector<Batch> all) {
  if (options.rehearse) all = {chunk_of(2, 256)};
  for (Batch& batch : all) batch.page_size = kWindowTokens;
  return all;
}

// Those that a sequence's tokens and the window before them may lie in.
int64_t window_pages_each(const Batch& batch) { return ceil_div(batch.tokens, kWindowTokens) + 2; }

int64_t window_pages(const Batch& batch) {
  return std::ssize(batch.lengths) * window_pages_each(batch);
}

// A sequence uses its window pages by turns.
Sequences place_with_window(Arrays& arrays, const Batch& batch) {
  const int64_t each = window_pages_each(batch);
  std::vector<PageId> pages;
  for (int64_t index = 0; index < std::ssize(batch.lengths); ++index) {
    for (int64_t page = 0; page * kWindowTokens < batch.lengths[index]; ++page) {
      pages.push_back(static_cast<PageId>(index * each + page % each));
    }
  }
  Sequences sequences = batch.place(arrays);
  sequences.window_pages = arrays.list(pages);
  return sequences;
}

Line time_window_call(const Stopwatch& watch, const Batch& batch, const WindowWorkload& call,
                      bool fp8) {
  const auto device = watch.options().open_device();
  device->reserve({.max_tokens = batch.rows(),
                   .max_length = batch.longest(),
                   .fp8_cache = fp8,
                   .window = {call}});
  Arrays arrays(*device);
  const int64_t most = call.top_k > 0 ? call.top_k : batch.longest();
  int64_t attended = 0;
  batch.for_each_position([&](int64_t position) {
    attended += std::min(position + 1, kWindowTokens) + std::min((position + 1) / call.ratio, most);
  });
  int64_t entries = batch.keys(kWindowTokens + batch.tokens - 1);
  for (const int64_t length : batch.lengths)
    entries += std::min(length / call.ratio, batch.tokens * most);
  const std::array shape{batch.rows(), call.heads, kWindowWidth};
  WindowAttention op{.query = arrays.random<3>(DType::kBF16, shape),
                     .window_tokens = kWindowTokens,
                     .sequences = place_with_window(arrays, batch),
                     .sinks = arrays.floats(1, call.heads)[0],
                     .softmax_scale = 0.044F,
                     .rope = arrays.floats(batch.longest(), kWindowEntry.plain),
                     .out = arrays.zeros<3>(DType::kBF16, shape)};
  if (call.top_k > 0) op.selected = batch.spread_selection(arrays, call.top_k, call.ratio);
  const int64_t cached = entries * (fp8 ? kWindowEntry.bytes() : 2 * kWindowWidth);
  const int64_t copies = watch.cold_copies(cached);
  const KvLayer windows =
      arrays.cache(kWindowEntry, copies * window_pages(batch), kWindowTokens, fp8);
  const KvLayer pooled =
      arrays.cache(kWindowEntry, copies * batch.pages(), kWindowTokens / call.ratio, fp8);
  const auto seconds = watch.time(*device, copies, [&](int64_t copy) {
    op.window = windows.rows(copy * window_pages(batch), window_pages(batch));
    op.pooled = pooled.rows(copy * batch.pages(), batch.pages());
    device->ops().run(op);
  });
  arrays.require_result(op.out);
  return {fmt::format("window {}, ratio {}, {} heads, {}", fp8 ? "FP8" : "BF16", call.ratio,
                      call.heads, batch.name),
          {cached + 4 * op.out.elements(), 4 * attended * call.heads * kWindowWidth},
          seconds};
}

double flops_per_second(const Line& line) {
  return static_cast<double>(line.cost.flops) / median(line.seconds);
}

Line time_square_gemm(const Stopwatch& watch) {
  const int64_t size = watch.options().size(8192, 64);
  const auto device = watch.options().open_device();
  device->reserve({.max_tokens = size});
  Arrays arrays(*device);
  const Linear op{arrays.random<2>(DType::kBF16, {size, size}),
                  arrays.weights(MatrixShape{{size}, size}),
                  {},
                  arrays.zeros<2>(DType::kBF16, {size, size})};
  const auto seconds = watch.time(*device, 1, [&](int64_t /*copy*/) { device->ops().run(op); });
  arrays.require_result(op.out);
  return {fmt::format("BF16 GEMM, N, K and M {}", size),
          {6 * size * size, 2 * size * size * size},
          seconds};
}

void time_window_store(const Stopwatch& watch, Device& device, int64_t tokens) {
  constexpr int64_t kHeads = 64;
  Arrays arrays(device);
  std::vector<StepToken> steps(tokens);
  for (int32_t row = 0; row < tokens; ++row) steps[row] = {.position = row, .window_slot = row};
  const WindowStore op{arrays.list(steps),
                       arrays.random<3>(DType::kBF16, {tokens, kHeads, kWindowWidth}),
                       arrays.random<2>(DType::kBF16, {tokens, kWindowWidth}),
                       arrays.floats(1, kWindowWidth)[0],
                       1e-6F,
                       arrays.floats(tokens, kWindowEntry.plain),
                       arrays.cache(kWindowEntry, 1, tokens, false)};
  const auto seconds = watch.time(device, 1, [&](int64_t /*copy*/) { device.ops().run(op); });
  arrays.require_result(op.query);
  watch.print(fmt::format("window store, {} heads, {} tokens", kHeads, tokens),
              {4 * (op.query.elements() + op.key.elements())}, seconds);
}

void time_pool_keys(const Stopwatch& watch, Device& device, const Batch& batch,
                    const PoolWorkload& call) {
  Arrays arrays(device);
  const int64_t channels = call.series * call.width;
  const int64_t entries = kWindowTokens / call.ratio;
  PoolKeys op{
      .values = arrays.floats(batch.rows(), channels),
      .gates = arrays.floats(batch.rows(), channels),
      .bias = arrays.floats(call.ratio, channels),
      .gain = arrays.floats(1, call.width)[0],
      .epsilon = 1e-6F,
      .rope = arrays.floats(batch.longest(), kWindowEntry.plain),
      .sequences = place_with_window(arrays, batch),
      .states = arrays.random<3>(DType::kF32, {window_pages(batch), kKeptStates, 2 * channels})
                    .as<float>()};
  if (call.for_index) {
    op.index = {arrays.zeros<3>(DType::kFp8, {batch.pages(), entries, call.width}),
                arrays.floats(batch.pages(), entries)};
  } else {
    op.cache = arrays.zeros<3>(DType::kBF16, {batch.pages(), entries, call.width});
  }
  const auto seconds = watch.time(device, 1, [&](int64_t /*copy*/) { device.ops().run(op); });
  if (!call.for_index) arrays.require_result(op.cache);
  // Each sequence reads a state and leaves one.
  watch.print(fmt::format("pooling, ratio {}, width {}, {}", call.ratio, call.width, batch.name),
              {8 * channels * (batch.rows() + 2 * std::ssize(batch.lengths))}, seconds);
}

}  // namespace

void time_window_attention(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  const Line gemm = time_square_gemm(watch);
  watch.print(gemm);
  for (const int64_t heads : options.cases<int64_t>({8, 64})) {
    for (const Batch& batch :
         window_batches(options, {equal_lengths(1, 8192), equal_lengths(128, 8192),
                                  one_long(131072, 63, 4096), chunk_of(1024, 32768)})) {
      for (const auto [ratio, top_k] :
           {std::array<int64_t, 2>{4, options.size(512, 16)}, {128, 0}}) {
        for (const bool fp8 : {false, true}) {
          const Line line = time_window_call(
              watch, batch,
              {heads, kWindowWidth, kWindowEntry.plain, kWindowTokens, ratio, top_k, batch.rows()},
              fp8);
          watch.print(line, fmt::format("{:7.0f}% of the GEMM",
                                        100 * flops_per_second(line) / flops_per_second(gemm)));
        }
      }
    }
  }
}

// Their rows have one copy, since a model's come from the kernel before.
void time_window_writes(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  const auto device = options.open_device();
  for (const Batch& batch : window_batches(
           options, {equal_lengths(1, 8192), equal_lengths(128, 8192), chunk_of(1024, 8192)})) {
    time_window_store(watch, *device, batch.rows());
    for (const PoolWorkload& call : {PoolWorkload{kWindowWidth, 64, 4, 2},
                                     {128, 64, 4, 2, true},
                                     {kWindowWidth, 64, 128, 1}}) {
      time_pool_keys(watch, *device, batch, call);
    }
  }
}

}  // namespace shoal::bench
