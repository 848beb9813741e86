#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/queue.h"
#include "ops/fabric.h"

namespace shoal::cuda {

struct NcclRank {
  int ordinal = 0;
  cudaStream_t stream = nullptr;
  Queue& queue;
  int64_t group_ranks = 1;
};

// The result lasts until the process ends: NCCL's teardown can hang once a peer has gone.
std::unique_ptr<Fabric> connect_with_nccl(const NcclRank& rank, Bootstrap& bootstrap);

}  // namespace shoal::cuda
