#include <deep_gemm/impls/sm90_bf16_gemm.cuh>
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
#include <deep_gemm/impls/sm90_fp8_paged_mqa_logits.cuh>

#include "bench/gpu/peers/deep_gemm_kernels.h"

namespace shoal::bench::deep {
namespace {

using deep_gemm::GemmType;
using enum Form;
using enum Multicast;

template <Form kForm, int kGroups, int kN, int kK, int kTileM, int kTileN, Multicast kCast = kNone>
GemmKernel gemm(int64_t rows) {
  constexpr Tile kTile{kTileM, kTileN, kCast};
  constexpr int kStages = pipeline_of({kForm, kGroups, 0, kN, kK}, kTile).stages;
  constexpr auto kByRows = cute::UMMA::Major::K;
  constexpr GemmType kType = kForm == kContiguous ? GemmType::MGroupedContiguous
                             : kForm == kMasked   ? GemmType::MGroupedMasked
                                                  : GemmType::Normal;
  GemmKernel kernel{{kForm, kGroups, rows, kN, kK}, kTile};
  if constexpr (kForm == kBf16) {
    kernel.entry = reinterpret_cast<const void*>(
        &deep_gemm::sm90_bf16_gemm_impl<
            kByRows, kByRows, 0, kN, kK, kGroups, kTileM, kTileN, kStepBytes / 2, kStepBytes,
            kStepBytes, kTile.out_swizzle(), kStages, kLoadThreads, kTile.math_threads(),
            kTile.cluster(), kCast == kInput, kSms, kType, false, cutlass::bfloat16_t>);
  } else {
    kernel.entry = reinterpret_cast<const void*>(
        &deep_gemm::sm90_fp8_gemm_1d2d_impl<kByRows, 0, kN, kK, kGroups, kTileM, kTileN, kStepBytes,
                                            kStepBytes, kStepBytes, kTile.out_swizzle(), kStages,
                                            kLoadThreads, kTile.math_threads(), kTile.cluster(),
                                            kCast == kInput, kSms, kType, cutlass::bfloat16_t>);
  }
  return kernel;
}

}  // namespace

// The first for a shape is what DeepGEMM's host code picks on 132 SMs, by its model of the traffic
// through L1 and L2. A second is there if that model rates it the same, or for a large product of
// R1's, in case the model is wrong.
std::vector<GemmKernel> gemm_kernels() {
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

const void* index_schedule_kernel() {
  return reinterpret_cast<const void*>(
      &deep_gemm::sched::sm90_paged_mqa_logits_metadata<kMostIndexSequences, kIndexSpan, kSms>);
}

const void* index_scores_kernel() {
  return reinterpret_cast<const void*>(
      &deep_gemm::sm90_fp8_paged_mqa_logits<1, kIndexHeads, kIndexWidth, kIndexPage, true, false,
                                            kIndexStages, kIndexStages, kIndexSpan, kLoadThreads,
                                            128 * kIndexGroups, float>);
}

}  // namespace shoal::bench::deep
