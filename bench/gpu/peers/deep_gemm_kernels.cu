#include "bench/gpu/peers/deep_gemm_kernels.h"
#include "compute/cuda/deep_gemm/templates.cuh"

namespace shoal::bench::deep {
namespace {

using enum Form;
using enum Multicast;

template <Form kForm, int kGroups, int kN, int kK, int kTileM, int kTileN, Multicast kCast = kNone>
ShapedKernel gemm(int64_t rows) {
  constexpr GemmBuild kBuild{kForm, {kTileM, kTileN, kCast}, kSms, kGroups, kK};
  return {{kForm, kGroups, rows, kN, kK}, {kBuild, gemm_instance<kBuild, kN, kK>()}};
}

}  // namespace

// The first for a shape is what DeepGEMM's host code picks on 132 SMs, by its model of the traffic
// through L1 and L2. A second is there if that model rates it the same, or for a large product of
// R1's, in case the model is wrong.
std::vector<ShapedKernel> gemm_kernels() {
  return {
      // Form, groups, N, K, the tile, and the rows.
      // DeepSeek-R1.
      gemm<kFp8, 1, 2048, 7168, 16, 16>(1),
      gemm<kFp8, 1, 2048, 7168, 64, 32>(128),
      gemm<kFp8, 1, 2048, 7168, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 2048, 7168, 128, 128, kInput>(4096),
      gemm<kFp8, 1, 4096, 7168, 16, 32>(1),
      gemm<kFp8, 1, 4096, 7168, 64, 64>(128),
      gemm<kFp8, 1, 4096, 7168, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 4096, 7168, 128, 128, kInput>(4096),
      gemm<kFp8, 1, 7168, 2048, 16, 64>(1),
      gemm<kFp8, 1, 7168, 2048, 64, 112>(128),
      gemm<kFp8, 1, 7168, 2048, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 7168, 2048, 128, 128, kInput>(4096),
      gemm<kFp8, 1, 7168, 16384, 16, 64>(1),
      gemm<kFp8, 1, 7168, 16384, 64, 112>(128),
      gemm<kFp8, 1, 7168, 16384, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 7168, 16384, 128, 128, kInput>(4096),
      gemm<kBf16, 1, 256, 7168, 16, 16>(1),
      gemm<kBf16, 1, 256, 7168, 64, 16>(128),
      gemm<kBf16, 1, 256, 7168, 64, 128>(4096),
      gemm<kBf16, 1, 256, 7168, 128, 64>(4096),
      gemm<kBf16, 1, 129280, 7168, 16, 256, kWeights>(1),
      gemm<kBf16, 1, 129280, 7168, 128, 256, kWeights>(128),
      gemm<kBf16, 1, 129280, 7168, 256, 128, kInput>(4096),
      gemm<kBf16, 1, 129280, 7168, 128, 256, kWeights>(4096),
      gemm<kContiguous, 4, 4096, 7168, 128, 128, kInput>(256),
      gemm<kContiguous, 4, 4096, 7168, 128, 128, kWeights>(256),
      gemm<kContiguous, 4, 7168, 2048, 128, 160, kWeights>(256),
      gemm<kContiguous, 8, 4096, 7168, 128, 192, kWeights>(4096),
      gemm<kContiguous, 8, 4096, 7168, 128, 128, kInput>(4096),
      gemm<kContiguous, 8, 7168, 2048, 128, 192, kWeights>(4096),
      gemm<kContiguous, 8, 7168, 2048, 128, 128, kInput>(4096),
      gemm<kMasked, 4, 4096, 7168, 128, 128, kInput>(256),
      gemm<kMasked, 4, 4096, 7168, 128, 128, kWeights>(256),
      gemm<kMasked, 4, 7168, 2048, 128, 192, kWeights>(256),
      gemm<kMasked, 8, 4096, 7168, 128, 192, kWeights>(4096),
      gemm<kMasked, 8, 7168, 2048, 128, 192, kWeights>(4096),
      // The expansion of keys and values for 16 and 128 heads.
      gemm<kFp8, 1, 4096, 512, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 4096, 512, 256, 128, kInput>(16384),
      gemm<kFp8, 1, 32768, 512, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 32768, 512, 256, 128, kInput>(16384),
      // DeepSeek-V4-Flash.
      gemm<kFp8, 1, 1536, 4096, 16, 16>(1),
      gemm<kFp8, 1, 1536, 4096, 64, 32>(128),
      gemm<kFp8, 1, 1536, 4096, 128, 192, kWeights>(4096),
      gemm<kFp8, 1, 32768, 1024, 16, 128, kWeights>(1),
      gemm<kFp8, 1, 32768, 1024, 128, 128, kInput>(128),
      gemm<kFp8, 1, 32768, 1024, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 4096, 8192, 16, 32>(1),
      gemm<kFp8, 1, 4096, 8192, 64, 64>(128),
      gemm<kFp8, 1, 4096, 8192, 256, 128, kInput>(4096),
      gemm<kFp8, 1, 4096, 4096, 16, 32>(1),
      gemm<kFp8, 1, 4096, 4096, 64, 64>(128),
      gemm<kFp8, 1, 4096, 4096, 256, 128, kInput>(4096),
      gemm<kBf16, 1, 256, 4096, 16, 16>(1),
      gemm<kBf16, 1, 256, 4096, 64, 16>(128),
      gemm<kBf16, 1, 256, 4096, 64, 128>(4096),
      gemm<kBf16, 1, 129280, 4096, 16, 256, kWeights>(1),
      gemm<kBf16, 1, 129280, 4096, 128, 256, kWeights>(128),
      gemm<kBf16, 1, 129280, 4096, 256, 128, kInput>(4096),
      gemm<kContiguous, 4, 4096, 4096, 128, 128, kInput>(256),
      gemm<kContiguous, 4, 4096, 2048, 128, 128, kInput>(256),
      gemm<kContiguous, 8, 4096, 4096, 128, 192, kWeights>(4096),
      gemm<kContiguous, 8, 4096, 2048, 128, 192, kWeights>(4096),
      gemm<kMasked, 4, 4096, 4096, 128, 128, kInput>(256),
      gemm<kMasked, 4, 4096, 2048, 128, 128, kInput>(256),
      gemm<kMasked, 8, 4096, 4096, 128, 192, kWeights>(4096),
      gemm<kMasked, 8, 4096, 2048, 128, 192, kWeights>(4096),
  };
}

IndexKernels index_kernels() {
  return {kSms, kIndexHeads, schedule_instance<kSms>(), scores_instance<kIndexHeads>()};
}

}  // namespace shoal::bench::deep
