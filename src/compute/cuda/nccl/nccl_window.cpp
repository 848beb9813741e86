// Sets up a window on NCCL's device API, or says what these machines lack for one.

#include <nccl.h>
#include <nccl_device.h>

#include "compute/cuda/comm/window_layout.h"
#include "compute/cuda/driver/driver.h"
#include "compute/cuda/nccl/nccl_library.h"

namespace shoal::cuda {
namespace {

// The kernels hold NCCL's own structs, whose layout changes between releases.
void require_our_release() {
  if (const int version = nccl_version(); version / 100 != NCCL_VERSION_CODE / 100) {
    throw failure(fmt::format("its kernels are built for NCCL {}.{}, and this is {}", NCCL_MAJOR,
                              NCCL_MINOR, nccl_version_text(version)),
                  "use the NCCL that comes with Shoal");
  }
}

// Every rank of a communicator gets the same answers.
void require_support(const ncclCommProperties& found) {
  if (found.nLsaTeams > 1 && found.ginType == NCCL_GIN_TYPE_NONE) {
    if (found.railedGinType != NCCL_GIN_TYPE_NONE) {
      throw failure("NCCL has GPU-initiated networking only along rails",
                    "let every network card reach every other, and do not set NCCL_CROSS_NIC=0");
    }
    throw failure(
        "NCCL has no GPU-initiated networking between these nodes",
        "it needs ConnectX cards, nvidia-peermem or DMA-BUF, and with two ports on a card "
        "NCCL_IB_MERGE_NICS=0");
  }
  if (!found.deviceApiSupport) {
    throw failure("NCCL cannot map these GPUs' memory into each other",
                  "they need peer access, and neither NCCL_CUMEM_ENABLE nor NCCL_WIN_ENABLE at 0");
  }
}

}  // namespace

void* allocate_for_window(const NcclRank& rank, int64_t& bytes) {
  bytes = round_up(bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
  void* memory = nullptr;
  check_nccl(SHOAL_NCCL(ncclMemAlloc)(&memory, bytes), "allocating a window");
  check_cuda(cudaMemsetAsync(memory, 0, bytes, rank.stream.handle), "clearing a window");
  check_cuda(cudaStreamSynchronize(rank.stream.handle), "clearing a window");
  return memory;
}

ncclWindow_t register_window(ncclComm_t communicator, void* memory, int64_t bytes) {
  ncclWindow_t window = nullptr;
  check_nccl(SHOAL_NCCL(ncclCommWindowRegister)(communicator, memory, bytes, &window,
                                                NCCL_WIN_COLL_SYMMETRIC),
             "registering a window");
  return window;
}

std::unique_ptr<Window> open_nccl_window(const NcclRank& rank, ncclComm_t communicator,
                                         int64_t bytes) {
  require_our_release();
  ncclCommProperties found = NCCL_COMM_PROPERTIES_INITIALIZER;
  check_nccl(SHOAL_NCCL(ncclCommQueryProperties)(communicator, &found), "listing what it supports");
  require_support(found);

  int64_t size = window_bytes(bytes, found.nRanks);
  void* memory = allocate_for_window(rank, size);
  ncclWindow_t window = register_window(communicator, memory, size);

  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  if (found.nLsaTeams > 1) {
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginContextCount = 1;
    needs.ginSignalCount = kSignals;
    needs.ginVaSignalsRequired = false;
  }
  ncclDevComm team{};
  check_nccl(SHOAL_NCCL(ncclDevCommCreate)(communicator, &needs, &team),
             "connecting the GPUs' kernels");
  return make_nccl_window(rank.queue, team, window, static_cast<std::byte*>(memory), bytes);
}

}  // namespace shoal::cuda
