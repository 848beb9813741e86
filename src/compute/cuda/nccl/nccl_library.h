#pragma once

// What the files that call NCCL share.

#include <nccl.h>

#include <memory>

#include "compute/cuda/comm/node_sum.h"
#include "compute/cuda/driver/libraries.h"
#include "compute/cuda/nccl/nccl_fabric.h"

struct ncclDevComm;  // NOLINT(readability-identifier-naming): NCCL's name.

namespace shoal::cuda {

int nccl_version();  // 10000 * major + 100 * minor + patch
std::string nccl_version_text(int version);
// Throws an Error with NCCL's own account of a failure.
void check_nccl(ncclResult_t status, const char* doing);

// Zeroed memory that a window can be registered over. `bytes` is rounded up.
void* allocate_for_window(const NcclRank& rank, int64_t& bytes);
// Waits for every rank, so no peer writes to the memory before it is cleared.
ncclWindow_t register_window(ncclComm_t communicator, void* memory, int64_t bytes);

// Maps the windows of `communicator`'s ranks into each other, and tries a sum. Every rank of the
// replica calls it together, and all get a team or none does. `why_not` says why not, unless it is
// that the ranks do not share a node or that NCCL cannot map their memory.
std::optional<NodeTeam> open_node_team(const NcclRank& rank, ncclComm_t communicator,
                                       Bootstrap& bootstrap, std::string& why_not);

// The low-latency exchange on NCCL's device API. Every rank of `communicator` calls it together.
std::unique_ptr<Window> open_nccl_window(const NcclRank& rank, ncclComm_t communicator,
                                         int64_t bytes);
// Its kernels. `window` is registered over `memory`, of which the caller has the first `bytes`.
std::unique_ptr<Window> make_nccl_window(Queue& queue, const ncclDevComm& team, ncclWindow_t window,
                                         std::byte* memory, int64_t bytes);

}  // namespace shoal::cuda
