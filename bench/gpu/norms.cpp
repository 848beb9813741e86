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
    const auto floats = [&](int64_t rows, int64_t width) {
      return arrays.random<2>(DType::kF32, {rows, width}).as<float>();
    };
    const AddNorm norm{floats(tokens, kHidden),
                       arrays.random<2>(DType::kBF16, {tokens, kHidden}),
                       floats(1, kHidden)[0],
                       1e-6F,
                       arrays.zeros<2>(DType::kBF16, {tokens, kHidden}),
                       {arrays.zeros<2>(DType::kFp8, {tokens, kHidden}).as<Fp8>(),
                        floats(tokens, kHidden / kFp8Block)}};
    time("residual, norm and rounding", 13 * kHidden, norm);
    arrays.require_result(norm.out);

    const auto query = arrays.random<2>(DType::kBF16, {tokens, kQuery});
    const auto key = arrays.random<2>(DType::kBF16, {tokens, kKey});
    const QkSquares squares{query, key, floats(tokens, 2)};
    const View<float, 1> ones = arrays.list(std::vector(kQuery, 1.0F));
    time("a norm over all heads", 4 * (kQuery + kKey), squares,
         QkNorm{query, key, {squares.out.data, {1, tokens, 2}}, ones, ones.rows(0, kKey), 1e-6F});
    arrays.require_result(query);
  }
}

}  // namespace shoal::bench
