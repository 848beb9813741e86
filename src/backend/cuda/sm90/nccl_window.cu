#include <nccl_device.h>

#include <cuda/atomic>

#include "backend/cuda/comm/put_and_signal.cuh"
#include "backend/cuda/sm90/nccl_library.h"

namespace shoal::cuda {
namespace {

// Peers that share NVLink, NCCL's LSA team, are written with plain stores. GIN has the network
// card write the others.
struct NcclPort {
  using Counter = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>;

  ncclDevComm team;
  ncclWindow_t window;
  int64_t signals_offset;

  SHOAL_DEVICE bool is_near(int peer) const {
    return peer / team.lsaSize == team.rank / team.lsaSize;
  }
  template <class T>
  SHOAL_DEVICE T* near(int peer, int64_t offset) const {
    return static_cast<T*>(ncclGetLsaPointer(window, offset, peer % team.lsaSize));
  }
  SHOAL_DEVICE Counter counter(int peer, Signal signal) const {
    return Counter(near<uint64_t>(peer, signals_offset)[signal]);
  }

  SHOAL_DEVICE void put_value(int peer, int64_t to, int32_t value) const {
    if (is_near(peer)) {
      *near<int32_t>(peer, to) = value;
    } else {
      ncclGin(team, 0).putValue(ncclTeamWorld(team), peer, window, to, value);
    }
  }

  SHOAL_DEVICE void put_and_signal(int peer, int64_t to, int64_t from, int64_t bytes,
                                   Signal signal) const {
    if (is_near(peer)) {
      int4* target = near<int4>(peer, to);
      const int4* source = near<int4>(team.rank, from);
      for (int64_t i = threadIdx.x; i < bytes / 16; i += blockDim.x) target[i] = source[i];
      sync_block();
      if (thread_index() == 0) counter(peer, signal).fetch_add(1, ::cuda::memory_order_release);
    } else if (thread_index() == 0) {
      const ncclGin network(team, 0);
      const ncclGin_SignalInc done{static_cast<ncclGinSignal_t>(signal)};
      if (bytes > 0) {
        network.put(ncclTeamWorld(team), peer, window, to, window, from, bytes, done);
      } else {
        network.signal(ncclTeamWorld(team), peer, done);
      }
    }
  }

  SHOAL_DEVICE void await(Signal signal, uint64_t times) const {
    if (thread_index() != 0) return;
    while (counter(team.rank, signal).load(::cuda::memory_order_acquire) < times * team.lsaSize) {
    }
    if (team.lsaSize == team.nRanks) return;
    ncclGin(team, 0).waitSignal(ncclCoopThread(), signal, times * (team.nRanks - team.lsaSize));
  }
};

}  // namespace

std::unique_ptr<Window> open_nccl_window(const NcclRank& rank, ncclComm_t communicator,
                                         int64_t bytes) {
  // The kernels hold NCCL's own structs, whose layout changes between releases.
  int version = 0;
  check_nccl(SHOAL_NCCL(ncclGetVersion)(&version), "giving its version");
  if (version / 100 != NCCL_VERSION_CODE / 100) {
    throw failure(
        fmt::format("the low-latency exchange was built for NCCL {}.{}, and this is {}.{}",
                    NCCL_MAJOR, NCCL_MINOR, version / 10000, version / 100 % 100),
        "install that NCCL, rebuild Shoal, or use --deepep-mode normal");
  }
  int ranks = 0;
  check_nccl(SHOAL_NCCL(ncclCommCount)(communicator, &ranks), "counting its ranks");
  const int64_t size = round_up(window_bytes(bytes, ranks), NCCL_WIN_REQUIRED_ALIGNMENT);
  void* memory = nullptr;
  check_nccl(SHOAL_NCCL(ncclMemAlloc)(&memory, size), "allocating the low-latency buffers");
  // Registering waits for every rank, so no peer writes before this is done.
  if (cudaMemset(memory, 0, size) != cudaSuccess || cudaDeviceSynchronize() != cudaSuccess) {
    throw failure("cannot clear the low-latency buffers", "check the GPU with `nvidia-smi -q`");
  }

  const char* doing = "setting up the low-latency exchange (--deepep-mode normal does without it)";
  NcclPort port{.signals_offset = bytes + int64_t{offsetof(WindowControl, direct_signals)}};
  check_nccl(SHOAL_NCCL(ncclCommWindowRegister)(communicator, memory, size, &port.window,
                                                NCCL_WIN_COLL_SYMMETRIC),
             doing);
  const auto near_team = reinterpret_cast<ncclTeam_t (*)(ncclComm_t)>(nccl_symbol("ncclTeamLsa"));
  ncclDevCommRequirements needs{};
  needs.ginForceEnable = near_team(communicator).nRanks < ranks;
  needs.ginContextCount = needs.ginForceEnable ? 1 : 0;
  needs.ginSignalCount = needs.ginForceEnable ? kSignals : 0;
  check_nccl(SHOAL_NCCL(ncclDevCommCreate)(communicator, &needs, &port.team), doing);
  return std::make_unique<PutAndSignalWindow<NcclPort>>(rank.queue, port, port.team.rank, ranks,
                                                        static_cast<std::byte*>(memory), bytes);
}

}  // namespace shoal::cuda
