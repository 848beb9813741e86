#pragma once

// NCCL is loaded on first use, so that one GPU serves without it.

#include <nccl.h>

#include <memory>

#include "backend/cuda/sm90/nccl_fabric.h"

namespace shoal::cuda {

void* nccl_symbol(const char* name);
// Throws an Error with NCCL's own account of a failure.
void check_nccl(ncclResult_t status, const char* doing);

// The low-latency exchange on NCCL's device API. Every rank of `communicator` calls it together.
std::unique_ptr<Window> open_nccl_window(const NcclRank& rank, ncclComm_t communicator,
                                         int64_t bytes);

}  // namespace shoal::cuda

// One of NCCL's functions.
#define SHOAL_NCCL(name)                                                        \
  ([] {                                                                         \
    static const auto kFunction =                                               \
        reinterpret_cast<decltype(&(name))>(::shoal::cuda::nccl_symbol(#name)); \
    return kFunction;                                                           \
  }())
