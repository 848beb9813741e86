#include "model/parallel/in_process_fabric.h"

#include "compute/ops/wait_clock.h"

namespace shoal {

class InProcessRanks::RankFabric final : public Fabric {
 public:
  RankFabric(InProcessRanks& ranks, int64_t rank, Device& device)
      : ranks_(ranks), rank_(rank), device_(device), idle_(device.make_fence()) {}

  std::string description() const override { return "copies within the process"; }
  bool can_be_captured() const override { return false; }
  void abort() override { ranks_.abort(); }
  double seconds_waited() const override { return clock_.seconds(); }

  void all_to_all(const std::byte* from, std::span<const Parcel> sent, std::byte* to,
                  std::span<const Parcel> received) override {
    ranks_.offers_[rank_] = {from, sent};
    wait_for_all(/*may_abort=*/true);
    for (size_t peer = 0; peer < received.size(); ++peer) {
      const Offer& offer = ranks_.offers_[peer];
      const auto [offset, bytes] = offer.sent[rank_];
      SHOAL_CHECK(bytes == received[peer].bytes, "rank {} sends {} bytes, and rank {} expects {}",
                  peer, bytes, rank_, received[peer].bytes);
      if (bytes > 0) device_.upload(to + received[peer].offset, offer.from + offset, bytes);
    }
    // Every rank is inside this call by now, and reads the others' memory.
    wait_for_all(/*may_abort=*/false);
  }

 private:
  void wait_for_all(bool may_abort) {
    idle_->record();
    idle_->wait();
    const WaitClock::Running running(clock_);
    ranks_.meet(may_abort);
  }

  InProcessRanks& ranks_;
  int64_t rank_;
  Device& device_;
  std::unique_ptr<Fence> idle_;
  WaitClock clock_;
};

std::unique_ptr<Fabric> InProcessRanks::fabric(int64_t rank, Device& device) {
  return std::make_unique<RankFabric>(*this, rank, device);
}

void InProcessRanks::meet(bool may_abort) {
  std::unique_lock lock(mutex_);
  if (may_abort && aborted_) throw exchange_aborted();
  const int64_t meeting = meetings_;
  if (++arrived_ == offers_.size()) {
    arrived_ = 0;
    ++meetings_;
    lock.unlock();
    return changed_.notify_all();
  }
  changed_.wait(lock, [&] { return meetings_ > meeting || (may_abort && aborted_); });
  if (meetings_ == meeting) throw exchange_aborted();
}

void InProcessRanks::abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

InProcessReplica::InProcessReplica(int64_t stages, int64_t ranks) : ranks_(ranks) {
  while (std::ssize(stages_) < stages) stages_.emplace_back(ranks);
  while (std::ssize(pairs_) < (stages - 1) * ranks) pairs_.emplace_back(2);
}

RankFabrics InProcessReplica::fabrics(int64_t stage, int64_t rank, Device& device) {
  const int64_t number = stage * ranks_ + rank;
  RankFabrics own;
  if (ranks_ > 1) own.stage = stages_[stage].fabric(rank, device);
  if (stage > 0) own.previous = pairs_[number - ranks_].fabric(1, device);
  if (number < std::ssize(pairs_)) own.next = pairs_[number].fabric(0, device);
  return own;
}

}  // namespace shoal
