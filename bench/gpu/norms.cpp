#include <fmt/format.h>

#include "bench/gpu/arrays.h"
#include "bench/gpu/sections.h"

namespace shoal::bench {

// Their rows have one copy, since a model's come from the kernel before.
void time_norms(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  constexpr int64_t kHidden = 7168;
  constexpr int64_t kQuery = 6144;  // These two are MiniMax-M2's.
  constexpr int64_t kKey = 1024;
  const auto device = options.open_device();
  for (const int64_t tokens : options.cases<int64_t>({1, 128, 8192})) {
    Arrays arrays(*device);
    const auto time = [&](std::string_view name, int64_t token_bytes, const auto&... ops) {
      watch.print(fmt::format("{}, {} tokens", name, tokens), {tokens * token_bytes},
                  watch.time(*device, 1, [&](int64_t /*copy*/) { (device->ops().run(ops), ...); }));
    };
    const AddNorm norm{arrays.floats(tokens, kHidden),
                       arrays.random<2>(DType::kBF16, {tokens, kHidden}),
                       arrays.floats(1, kHidden)[0],
                       1e-6F,
                       arrays.zeros<2>(DType::kBF16, {tokens, kHidden}),
                       {arrays.zeros<2>(DType::kFp8, {tokens, kHidden}).as<Fp8>(),
                        arrays.floats(tokens, kHidden / kFp8Block)}};
    time("residual, norm and rounding", 13 * kHidden, norm);
    arrays.require_result(norm.out);

    const auto query = arrays.random<2>(DType::kBF16, {tokens, kQuery});
    const auto key = arrays.random<2>(DType::kBF16, {tokens, kKey});
    const QkSquares squares{query, key, arrays.floats(tokens, 2)};
    const View<float, 1> ones = arrays.list(std::vector(kQuery, 1.0F));
    time("a norm over all heads", 4 * (kQuery + kKey), squares,
         QkNorm{query, key, {squares.out.data, {1, tokens, 2}}, ones, ones.rows(0, kKey), 1e-6F});
    arrays.require_result(query);
  }
}

// The bytes count one read and one write of the streams. Calls take turns over copies of the
// weight.
void time_streams(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  constexpr int64_t kStreams = 4;
  constexpr int64_t kLogits = kStreams * (kStreams + 2);
  for (const int64_t real_hidden : options.cases<int64_t>({4096, 7168})) {
    for (const int64_t tokens : options.cases<int64_t>({1, 16, 128, 1024, 8192})) {
      const int64_t hidden = options.size(real_hidden, 128);
      const int64_t width = kStreams * hidden;
      const auto device = options.open_device();
      device->reserve({.max_tokens = tokens, .hidden = hidden, .streams = kStreams});
      Arrays arrays(*device);
      const int64_t copies = watch.cold_copies(4 * kLogits * width);
      const View<float, 2> weights = arrays.floats(copies * kLogits, width);
      MixStreams op{.residual = arrays.floats(tokens, width),
                    .delta = arrays.random<2>(DType::kBF16, {tokens, hidden}),
                    .coefficients = arrays.floats(tokens, kStreams * (kStreams + 1)),
                    .next = {.base = arrays.floats(1, kLogits)[0],
                             .scale = arrays.list(std::vector(3, 0.01F)),
                             .epsilon = 1e-6F,
                             .rounds = 20},
                    .gain = arrays.floats(1, hidden)[0],
                    .epsilon = 1e-6F,
                    .out = arrays.zeros<2>(DType::kBF16, {tokens, hidden}),
                    .rounded = {arrays.zeros<2>(DType::kFp8, {tokens, hidden}).as<Fp8>(),
                                arrays.floats(tokens, hidden / kFp8Block)}};
      const auto seconds = watch.time(*device, copies, [&](int64_t copy) {
        op.next.weight = weights.rows(copy * kLogits, kLogits);
        device->ops().run(op);
      });
      arrays.require_result(op.out);
      watch.print(
          fmt::format("4 streams of {}, {} tokens", hidden, tokens),
          {4 * kLogits * width + tokens * (8 * width + 5 * hidden), 2 * tokens * kLogits * width},
          seconds);
    }
  }
}

}  // namespace shoal::bench
