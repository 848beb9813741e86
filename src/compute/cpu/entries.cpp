#include "compute/cpu/entries.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shoal::cpu {
namespace {

// The fast Walsh-Hadamard transform, in place.
void hadamard(const Kernels& kernels, float* values, int64_t width) {
  for (int64_t distance = 1; distance < width; distance *= 2) {
    for (float* low = values; low < values + width; low += 2 * distance) {
      for (int64_t i = 0; i < distance; ++i) {
        const float difference = low[i] - low[i + distance];
        low[i] += low[i + distance];
        low[i + distance] = difference;
      }
    }
  }
  kernels.scale(values, 1 / std::sqrt(static_cast<float>(width)), width, values);
}

}  // namespace

void layer_norm(const Kernels& kernels, const float* in, View<const float, 1> gain,
                const float* bias, float epsilon, float* out) {
  const int64_t width = gain.shape[0];
  const float mean = std::accumulate(in, in + width, 0.0F) / static_cast<float>(width);
  std::transform(in, in + width, out, [=](float value) { return value - mean; });
  kernels.rms_norm(out, gain.data, epsilon, width, out);
  kernels.blend(out, 1, bias, 1, width, out);
}

void rotate(float* values, View<const float, 1> angles, Pairing pairing, Turn turn) {
  const int64_t pairs = angles.shape[0] / 2;
  const int64_t step = pairing == Pairing::kInterleaved ? 2 : 1;
  const int64_t partner = pairing == Pairing::kInterleaved ? 1 : pairs;
  for (int64_t i = 0; i < pairs; ++i, values += step) {
    const float a = values[0];
    const float b = values[partner];
    const float cosine = angles[i];
    const float sine = turn == Turn::kBack ? -angles[pairs + i] : angles[pairs + i];
    values[0] = a * cosine - b * sine;
    values[partner] = a * sine + b * cosine;
  }
}

void store(const Kernels& kernels, const float* values, const Fp8Entry& entry, const KvLayer& cache,
           int64_t slot) {
  const int64_t first = slot * cache.shape[2];
  if (cache.type == DType::kFp8) return entry.write(values, cache.data + first);
  kernels.narrow(values, entry.values(), cache.as<BF16>().data + first);
}

float encode_for_index(const Kernels& kernels, std::span<float> values, Fp8* codes) {
  hadamard(kernels, values.data(), std::ssize(values));
  return quantize(values, codes);
}

void store(const Kernels& kernels, float* key, const IndexCache& cache, int64_t slot) {
  const int64_t width = cache.keys.shape[2];
  cache.scales.data[slot] =
      encode_for_index(kernels, {key, key + width}, cache.keys.as<Fp8>().data + slot * width);
}

}  // namespace shoal::cpu
