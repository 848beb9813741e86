#include <utility>

#include "compute/cuda/deep_gemm/kernels.h"
#include "compute/cuda/deep_gemm/templates.cuh"

namespace shoal::cuda::deep {
namespace {

template <size_t... kGemm, size_t... kSms, size_t... kHeads>
Entries instances(std::index_sequence<kGemm...>, std::index_sequence<kSms...>,
                  std::index_sequence<kHeads...>) {
  return {{gemm_instance<kGemmBuilds[kGemm]>()...},
          {schedule_instance<kSmCounts[kSms]>()...},
          {scores_instance<kHeadCounts[kHeads]>()...}};
}

}  // namespace

Entries entries() {
  return instances(std::make_index_sequence<kGemmBuilds.size()>(),
                   std::make_index_sequence<kSmCounts.size()>(),
                   std::make_index_sequence<kHeadCounts.size()>());
}

}  // namespace shoal::cuda::deep
