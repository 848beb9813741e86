#include "compute/cpu/kernels/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/kernels/kernels.cpp"
#include <hwy/foreach_target.h>  // Compiles this file again for each target.

#include "compute/cpu/kernels/amx_gemm-inl.h"
#include "compute/cpu/kernels/elementwise-inl.h"
#include "compute/cpu/kernels/gemm-inl.h"
#include "compute/cpu/kernels/low_rank-inl.h"
#include "compute/cpu/kernels/panels-inl.h"
#include "compute/cpu/kernels/recurrent-inl.h"
#include "compute/cpu/kernels/softmax-inl.h"
#include "compute/cpu/kernels/streams-inl.h"

// No target attributes here: this runs before anyone knows what the machine has.
namespace shoal::cpu::HWY_NAMESPACE {

template <class Operand>
Kernels kernels(std::string_view instruction_set) {
  return {.instruction_set = instruction_set,
          .strip_rows = kStripRows,
          .store_operands = store_operands<Operand>,
          .operand_bytes = operand_bytes<Operand>,
          .multiply = multiply<Operand>,
          .pack_rows = pack_rows,
          .pack_transposed = pack_transposed,
          .widen = widen,
          .narrow = narrow,
          .widen_codes = widen_codes,
          .weigh_positive = weigh_positive,
          .blend = blend,
          .scale = scale,
          .sum_of_squares = sum_of_squares,
          .normalize = normalize,
          .rms_norm = rms_norm,
          .normed_dot = normed_dot,
          .glu = glu,
          .gate = gate,
          .add_low_rank = add_low_rank,
          .convolve = convolve,
          .bounded_decays = bounded_decays,
          .extend_block = extend_block,
          .close_block = close_block,
          .mix_streams = mix_streams,
          .dot_rows = dot_rows,
          .all_finite = all_finite,
          .max = max,
          .argmax = argmax,
          .exponentiate = exponentiate,
          .add_to_means = add_to_means,
          .gumbel_scores = gumbel_scores,
          .keep_preceding = keep_preceding};
}

}  // namespace shoal::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace shoal::cpu {

std::vector<Kernels> runnable_kernels() {
  [[maybe_unused]] const int64_t targets = hwy::SupportedTargets();
  std::vector<Kernels> sets;
#if HWY_TARGETS & HWY_AVX3_ZEN4
  if ((targets & HWY_AVX3_DL) != 0 && amx::enable()) {
    Kernels& set = sets.emplace_back(N_AVX3_ZEN4::kernels<BF16>("amx_bf16"));
    set.store_operands = N_AVX3_ZEN4::on_amx::store_operands;
    set.multiply = N_AVX3_ZEN4::on_amx::multiply;
  }
  if ((targets & HWY_AVX3_ZEN4) != 0) sets.push_back(N_AVX3_ZEN4::kernels<BF16>("avx512_bf16"));
#endif
#if HWY_TARGETS & HWY_AVX3_DL
  if ((targets & HWY_AVX3_DL) != 0) sets.push_back(N_AVX3_DL::kernels<float>("avx512_vnni"));
#endif
#if HWY_TARGETS & HWY_AVX3
  if ((targets & HWY_AVX3) != 0) sets.push_back(N_AVX3::kernels<float>("avx512"));
#endif
#if HWY_TARGETS & HWY_AVX2
  if ((targets & HWY_AVX2) != 0) sets.push_back(N_AVX2::kernels<float>("avx2"));
#endif
  sets.push_back(HWY_NAMESPACE::kernels<float>("baseline"));
  // Slow, but it lets every machine test the code that avx512_bf16 runs.
  sets.push_back(HWY_NAMESPACE::kernels<BF16>("emulated_bf16"));
  return sets;
}

}  // namespace shoal::cpu
#endif
