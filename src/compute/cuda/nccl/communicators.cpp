#include "compute/cuda/nccl/communicators.h"

#include <cstring>

#include "compute/cuda/driver/driver.h"
#include "compute/cuda/nccl/nccl_library.h"

namespace shoal::cuda {
namespace {

// For teardown, where no one is left to tell. A fault of the GPU is the next fence's to report.
void ignoring_errors(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

void Communicators::connect(Bootstrap& bootstrap) {
  ncclUniqueId id{};
  if (bootstrap.rank() == 0) check_nccl(SHOAL_NCCL(ncclGetUniqueId)(&id), "opening its port");
  const std::string first = bootstrap.all_gather({id.internal, sizeof(id.internal)})[0];
  SHOAL_CHECK(first.size() == sizeof(id.internal));
  std::memcpy(id.internal, first.data(), first.size());
  const auto number = static_cast<int>(bootstrap.rank());
  check_nccl(
      SHOAL_NCCL(ncclCommInitRank)(&replica_, static_cast<int>(bootstrap.ranks()), id, number),
      "connecting the ranks");
  if (rank_.group_ranks > 1 && rank_.group_ranks < bootstrap.ranks()) {
    check_nccl(SHOAL_NCCL(ncclCommSplit)(replica_, number / static_cast<int>(rank_.group_ranks),
                                         number, &group_, nullptr),
               "connecting an attention group");
  }
  auto& checks = rank_.stream.network_checks;
  network_check_ = checks.emplace(checks.end(), [this] { check_network(); });
}

// Such an error is fatal to a communicator, whose kernels would wait for ever.
void Communicators::check_network() {
  for (ncclComm_t communicator : {replica_, group_}) {
    if (communicator == nullptr) continue;
    ncclResult_t status = ncclSuccess;
    check_nccl(SHOAL_NCCL(ncclCommGetAsyncError)(communicator, &status), "giving its state");
    if (status == ncclSuccess || status == ncclInProgress) continue;
    try {
      check_nccl(status, "moving bytes between the ranks");
    } catch (const Error& error) {
      abort();
      throw PeerLost(error.what(), error.remedy());
    }
  }
}

// Revoking waits for the communicator's kernels, which may be queued behind the other's.
void Communicators::abort() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(aborted_, true)) return;
  rank_.queue.abort_waits();
  for (ncclComm_t communicator : {replica_, group_}) {
    if (communicator == nullptr) continue;
    revokers_.emplace_back([this, communicator] {
      rank_.queue.let_calls_end();
      ignoring_errors([&] { SHOAL_NCCL(ncclCommRevoke)(communicator, NCCL_REVOKE_DEFAULT); });
    });
  }
}

void Communicators::release(const std::function<void()>& calls) noexcept {
  cudaSetDevice(rank_.stream.ordinal);
  ignoring_errors([&] { rank_.stream.for_other_work(); });
  cudaStreamSynchronize(rank_.stream.handle);
  const std::scoped_lock lock(mutex_);
  revokers_.clear();
  ignoring_errors(calls);
}

Communicators::~Communicators() {
  abort();
  if (network_check_) rank_.stream.network_checks.erase(*network_check_);
  release([&] {
    for (ncclComm_t communicator : {group_, replica_}) {
      if (communicator != nullptr) SHOAL_NCCL(ncclCommAbort)(communicator);
    }
  });
  if (rank_.stream.network_checks.empty()) rank_.queue.forget_peers();
}

WindowMemory::WindowMemory(Communicators& owner, int64_t bytes)
    : owner_(owner), bytes_(round_up(bytes, NCCL_WIN_REQUIRED_ALIGNMENT)) {
  void* memory = nullptr;
  check_nccl(SHOAL_NCCL(ncclMemAlloc)(&memory, bytes_), "allocating a window");
  memory_ = {static_cast<std::byte*>(memory), [&owner](std::byte* start) {
               owner.release([&] { SHOAL_NCCL(ncclMemFree)(start); });
             }};
  Stream& stream = owner.rank().stream;
  check_cuda(cudaMemsetAsync(memory, 0, bytes_, stream.for_other_work()), "clearing a window");
  check_cuda(cudaStreamSynchronize(stream.handle), "clearing a window");
}

ncclWindow_t WindowMemory::register_with(ncclComm_t communicator) {
  communicator_ = communicator;
  check_nccl(SHOAL_NCCL(ncclCommWindowRegister)(communicator, data(), bytes_, &window_,
                                                NCCL_WIN_COLL_SYMMETRIC),
             "registering a window");
  return window_;
}

WindowMemory::~WindowMemory() {
  if (window_ == nullptr) return;
  owner_.release([&] { SHOAL_NCCL(ncclCommWindowDeregister)(communicator_, window_); });
}

}  // namespace shoal::cuda
