#include <dlfcn.h>

#include <array>
#include <cstring>

#include "backend/cuda/sm90/nccl_library.h"

namespace shoal::cuda {
namespace {

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw failure(
      fmt::format("CUDA failed while ordering an exchange: {}", cudaGetErrorString(status)));
}

class NcclFabric final : public Fabric {
 public:
  NcclFabric(const NcclRank& rank, Bootstrap& bootstrap) : rank_(rank) {
    select();
    check_cuda(cudaStreamCreateWithPriority(&side_, cudaStreamNonBlocking, -1));
    for (cudaEvent_t& event : events_) {
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    }
    ncclUniqueId id{};
    if (bootstrap.rank() == 0) check_nccl(SHOAL_NCCL(ncclGetUniqueId)(&id), "opening its port");
    const std::string first = bootstrap.all_gather({id.internal, sizeof(id.internal)})[0];
    SHOAL_CHECK(first.size() == sizeof(id.internal));
    std::memcpy(id.internal, first.data(), first.size());
    const auto number = static_cast<int>(bootstrap.rank());
    check_nccl(
        SHOAL_NCCL(ncclCommInitRank)(&replica_, static_cast<int>(bootstrap.ranks()), id, number),
        "connecting the ranks");
    if (rank.group_ranks == 1 || rank.group_ranks == bootstrap.ranks()) return;
    check_nccl(SHOAL_NCCL(ncclCommSplit)(replica_, number / static_cast<int>(rank.group_ranks),
                                         number, &group_, nullptr),
               "connecting an attention group");
  }

  std::string description() const override {
    int version = 0;
    check_nccl(SHOAL_NCCL(ncclGetVersion)(&version), "giving its version");
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
  bool can_be_captured() const override { return true; }

  void all_to_all(const std::byte* from, std::span<const Parcel> sent, std::byte* to,
                  std::span<const Parcel> received) override {
    const char* doing = "exchanging with the other ranks";
    select();
    check_nccl(SHOAL_NCCL(ncclGroupStart)(), doing);
    for (int peer = 0; peer < std::ssize(sent); ++peer) {
      if (const auto [offset, bytes] = sent[peer]; bytes > 0) {
        check_nccl(SHOAL_NCCL(ncclSend)(from + offset, bytes, ncclUint8, peer, replica_, stream_),
                   doing);
      }
      if (const auto [offset, bytes] = received[peer]; bytes > 0) {
        check_nccl(SHOAL_NCCL(ncclRecv)(to + offset, bytes, ncclUint8, peer, replica_, stream_),
                   doing);
      }
    }
    check_nccl(SHOAL_NCCL(ncclGroupEnd)(), doing);
  }

  bool all_reduce(Team team, const Activations<2>& values) override {
    select();
    check_nccl(
        SHOAL_NCCL(ncclAllReduce)(values.data, values.data, values.elements(), ncclBfloat16,
                                  ncclSum, team == Team::kReplica ? replica_ : group_, stream_),
        "adding the ranks' outputs");
    return true;
  }

  std::function<void()> aside(const std::function<void()>& calls) override {
    select();
    cudaEvent_t event = events_[asides_++ % events_.size()];
    check_cuda(cudaEventRecord(event, rank_.stream));
    check_cuda(cudaStreamWaitEvent(side_, event));
    stream_ = side_;
    calls();
    stream_ = rank_.stream;
    check_cuda(cudaEventRecord(event, side_));
    return [this, event] { check_cuda(cudaStreamWaitEvent(rank_.stream, event)); };
  }

  std::unique_ptr<Window> open_window(int64_t bytes) override {
    select();
    return open_nccl_window(rank_, replica_, bytes);
  }

 private:
  // A Device may move between threads. A failure shows in the call that follows.
  void select() const { cudaSetDevice(rank_.ordinal); }

  NcclRank rank_;
  cudaStream_t stream_ = rank_.stream;
  cudaStream_t side_ = nullptr;
  std::array<cudaEvent_t, 2> events_{};
  size_t asides_ = 0;
  ncclComm_t replica_ = nullptr;
  ncclComm_t group_ = nullptr;
};

}  // namespace

void* nccl_symbol(const char* name) {
  static void* const kLibrary = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  void* symbol = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  if (symbol != nullptr) return symbol;
  throw failure(kLibrary == nullptr ? "several GPUs need NCCL, and libnccl.so.2 cannot be loaded"
                                    : fmt::format("this NCCL lacks {}", name),
                fmt::format("install NCCL {}.{}, or add its folder to LD_LIBRARY_PATH", NCCL_MAJOR,
                            NCCL_MINOR));
}

void check_nccl(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  const std::string cause =
      fmt::format("NCCL failed while {}: {}: {}", doing, SHOAL_NCCL(ncclGetErrorString)(status),
                  SHOAL_NCCL(ncclGetLastError)(nullptr));
  const char* remedy = "set NCCL_DEBUG=INFO for its full account";
  if (status == ncclRemoteError) throw PeerLost(cause, remedy);
  throw failure(cause, remedy);
}

std::unique_ptr<Fabric> connect_with_nccl(const NcclRank& rank, Bootstrap& bootstrap) {
  return std::make_unique<NcclFabric>(rank, bootstrap);
}

}  // namespace shoal::cuda
