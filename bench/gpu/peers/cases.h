#pragma once

// Each makes a case's arrays, times one library on them and checks what it gave.

#include "bench/gpu/peers/peers.h"
#include "bench/gpu/peers/product.h"

namespace shoal::bench {

std::vector<PeerTime> time_deep_gemm(const DenseCase& work);
std::vector<PeerTime> time_cublas(const DenseCase& work);
// The rows come in order of their group, so nothing is sorted or gathered.
std::vector<PeerTime> time_deep_gemm(const GroupedCase& work, Form form);

std::vector<PeerTime> time_deep_gemm(const IndexCase& work);
// The whole has DeepGEMM expand the keys and values first.
std::vector<PeerTime> time_flashinfer(const PrefillCase& work);

}  // namespace shoal::bench
