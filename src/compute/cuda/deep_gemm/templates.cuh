#pragma once

// Instances of DeepGEMM's kernels, as entry points.

#include <deep_gemm/impls/sm90_bf16_gemm.cuh>
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
#include <deep_gemm/impls/sm90_fp8_paged_mqa_logits.cuh>

#include "compute/cuda/deep_gemm/tiling.h"

namespace shoal::cuda::deep {

// An N or a K of 0 is given at launch.
template <GemmBuild kBuild, int kN = 0, int kK = 0>
const void* gemm_instance() {
  using deep_gemm::GemmType;
  constexpr Tile kTile = kBuild.tile;
  constexpr int kStages = kBuild.pipeline().stages;
  constexpr bool kOnInput = kTile.multicast == Multicast::kInput;
  constexpr auto kByRows = cute::UMMA::Major::K;
  constexpr GemmType kType = kBuild.form == Form::kContiguous ? GemmType::MGroupedContiguous
                             : kBuild.form == Form::kMasked   ? GemmType::MGroupedMasked
                             : kBuild.form == Form::kPrefixSums
                                 ? GemmType::MGroupedContiguousWithPsumLayout
                                 : GemmType::Normal;
  if constexpr (kBuild.form == Form::kBf16) {
    return reinterpret_cast<const void*>(
        &deep_gemm::sm90_bf16_gemm_impl<
            kByRows, kByRows, 0, kN, kK, kBuild.groups, kTile.m, kTile.n, kRowBytes / 2, kRowBytes,
            kRowBytes, kTile.out_swizzle(), kStages, kLoadThreads, kTile.math_threads(),
            kTile.cluster(), kOnInput, kBuild.sms, kType, false, cutlass::bfloat16_t>);
  } else {
    return reinterpret_cast<const void*>(
        &deep_gemm::sm90_fp8_gemm_1d2d_impl<
            kByRows, 0, kN, kK, kBuild.groups, kTile.m, kTile.n, kRowBytes, kRowBytes, kRowBytes,
            kTile.out_swizzle(), kStages, kLoadThreads, kTile.math_threads(), kTile.cluster(),
            kOnInput, kBuild.sms, kType, cutlass::bfloat16_t>);
  }
}

template <int kSms>
const void* schedule_instance() {
  return reinterpret_cast<const void*>(
      &deep_gemm::sched::sm90_paged_mqa_logits_metadata<kMostQueries, kKeySpan, kSms>);
}

template <int kHeads>
const void* scores_instance() {
  return reinterpret_cast<const void*>(
      &deep_gemm::sm90_fp8_paged_mqa_logits<1, kHeads, kKeyWidth, kPageKeys, true, false,
                                            kKeyStages, kKeyStages, kKeySpan, kLoadThreads,
                                            128 * kKeyGroups, float>);
}

}  // namespace shoal::cuda::deep
