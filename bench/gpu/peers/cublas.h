#pragma once

#include "bench/gpu/peers/product.h"
#include "bench/gpu/peers/stream.h"

namespace shoal::bench {

// Its block-scaled products take rows in multiples of this.
inline constexpr int64_t kCublasFp8Rows = 8;

// The first few kernels that the machine's own cuBLASLt proposes for dense products like `example`.
// Throws if there is no such library, or it proposes none.
std::vector<Way> cublas_ways(Stream& stream, const Product& example);

}  // namespace shoal::bench
