#include <array>
#include <cstring>

#include "compute/cuda/comm/padded_link.h"
#include "compute/cuda/driver/driver.h"
#include "compute/cuda/nccl/nccl_library.h"

namespace shoal::cuda {
namespace {

constexpr const char* kOrdering = "ordering an exchange";

// NCCL sends and receives with a block for each channel, and such a block fills an SM. It has up to
// 32 between Hopper GPUs.
constexpr int kExchangeMultiprocessors = 32;

class NcclFabric final : public Fabric {
 public:
  NcclFabric(const NcclRank& rank, Bootstrap& bootstrap) : rank_(rank) {
    select();
    check_cuda(cudaStreamCreateWithPriority(&side_, cudaStreamNonBlocking, -1), kOrdering);
    for (cudaEvent_t& event : events_) {
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), kOrdering);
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
    if (rank.group_ranks > 1 && rank.group_ranks < bootstrap.ranks()) {
      check_nccl(SHOAL_NCCL(ncclCommSplit)(replica_, number / static_cast<int>(rank.group_ranks),
                                           number, &group_, nullptr),
                 "connecting an attention group");
    }
    rank.stream.check_network = [communicators = std::array{replica_, group_}] {
      for (ncclComm_t communicator : communicators) {
        if (communicator == nullptr) continue;
        ncclResult_t status = ncclSuccess;
        check_nccl(SHOAL_NCCL(ncclCommGetAsyncError)(communicator, &status), "giving its state");
        if (status != ncclInProgress) check_nccl(status, "moving bytes between the ranks");
      }
    };
    if (rank.small_sums && rank.group_ranks > 1) {
      node_team_ =
          open_node_team(rank, group_ != nullptr ? group_ : replica_, bootstrap, why_no_team_);
    }
  }

  std::string description() const override {
    const std::string name = "NCCL " + nccl_version_text(nccl_version());
    return why_no_team_.empty() ? name : fmt::format("{} (small sums too: {})", name, why_no_team_);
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
    const bool in_group = team == Team::kAttentionGroup || group_ == nullptr;
    if (node_team_ && in_group && sum_in_node(rank_.queue, *node_team_, values)) return true;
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
    check_cuda(cudaEventRecord(event, rank_.stream.handle), kOrdering);
    check_cuda(cudaStreamWaitEvent(side_, event), kOrdering);
    stream_ = side_;
    calls();
    stream_ = rank_.stream.handle;
    check_cuda(cudaEventRecord(event, side_), kOrdering);
    ++unawaited_;
    rank_.queue.leave_free(kExchangeMultiprocessors);
    return [this, event] {
      select();
      if (--unawaited_ == 0) rank_.queue.leave_free(0);
      check_cuda(cudaStreamWaitEvent(rank_.stream.handle, event), kOrdering);
    };
  }

  std::unique_ptr<Window> open_window(int64_t bytes) override {
    select();
    return open_nccl_window(rank_, replica_, bytes);
  }

  std::unique_ptr<ExpertLink> padded_link(std::byte* slabs) override {
    return make_padded_link(rank_.queue, *this, slabs);
  }

 private:
  // Comes before each use of the stream.
  void select() const {
    select_gpu(rank_.stream.ordinal);
    rank_.stream.for_other_work();
  }

  NcclRank rank_;
  cudaStream_t stream_ = rank_.stream.handle;
  cudaStream_t side_ = nullptr;
  std::array<cudaEvent_t, 2> events_{};
  size_t asides_ = 0;
  int unawaited_ = 0;
  ncclComm_t replica_ = nullptr;
  ncclComm_t group_ = nullptr;
  std::optional<NodeTeam> node_team_;  // The attention group, if it has one.
  std::string why_no_team_;
};

}  // namespace

int nccl_version() {
  int version = 0;
  check_nccl(SHOAL_NCCL(ncclGetVersion)(&version), "giving its version");
  return version;
}

std::string nccl_version_text(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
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
