#include "compute/offload/host_pools.h"

#include <chrono>
#include <future>
#include <utility>

#include "base/error.h"

namespace shoal::offload {
namespace {

// Longer than a GPU takes between two layers' experts in decode.
constexpr std::chrono::milliseconds kSpinning{3};
constexpr std::chrono::microseconds kNap{50};

const HostExperts& experts_in(const Mailbox::Notes& notes) {
  return *static_cast<const HostExperts*>(notes.experts);
}

}  // namespace

HostPools::HostPools(std::vector<HostPool> pools, const ExpertSplit& split)
    : pools_(std::move(pools)), split_(split) {
  SHOAL_CHECK(split.pools <= std::min(std::ssize(pools_), split.offloaded()));
  for (int64_t pool = 0; pool < split.pools; ++pool)
    on_cores_of(pool, [&] { devices_.push_back(pools_[pool].open()); });
}

HostPools::~HostPools() {
  if (mailbox_.notes != nullptr) std::atomic_ref(mailbox_.notes->closed) = 1;
  expect(1);
}

int64_t HostPools::allocated_bytes() const {
  int64_t bytes = 0;
  for (const auto& device : devices_) bytes += device->allocated_bytes();
  return bytes;
}

void HostPools::on_cores_of(int64_t pool, const std::function<void()>& work) const {
  std::async(std::launch::async, [&] {
    pools_[pool].pin();
    work();
  }).get();
}

const HostExperts& HostPools::pack(const FfnShape& shape, const FfnReader& read) {
  HostExperts& layer = *layers_.emplace_back(std::make_unique<HostExperts>());
  layer.number = std::ssize(layers_);
  for (int64_t pool = 0; pool < split_.pools; ++pool) {
    const FfnShape own = with_count(shape, split_.pool_slots(pool).count);
    on_cores_of(pool,
                [&] { layer.pools.push_back(devices_[pool]->pack(own, reader_of(pool, read))); });
  }
  return layer;
}

void HostPools::repack(const HostExperts& layer, const FfnReader& read) {
  for (int64_t pool = 0; pool < split_.pools; ++pool)
    on_cores_of(pool, [&] { devices_[pool]->repack(*layer.pools[pool], reader_of(pool, read)); });
}

FfnReader HostPools::reader_of(int64_t pool, const FfnReader& read) const {
  return [first = split_.resident + split_.pool_slots(pool).first, &read](
             int64_t index, FfnPart part) { return read(first + index, part); };
}

void HostPools::start(const SplitSizing& sizing, const Workload& workload, const Mailbox& mailbox) {
  mailbox_ = mailbox;
  for (int64_t pool = 0; pool < split_.pools; ++pool) {
    devices_[pool]->reserve(sizing.pool_workload(workload, pool));
    threads_.emplace_back([this, pool] { serve(pool); });
  }
}

void HostPools::expect(int64_t rounds) {
  expected_ += rounds;
  expected_.notify_all();
}

void HostPools::serve(int64_t pool) {
  pools_[pool].pin();
  for (int64_t round = 1; await(round); ++round) {
    try {
      answer(pool);
    } catch (const std::exception& error) {
      const std::scoped_lock lock(failure_mutex_);
      if (failure_.empty()) {
        failure_ = fmt::format("the CPU failed at the experts of MoE layer {}: {}",
                               experts_in(*mailbox_.notes).number, error.what());
      }
    }
    ++std::atomic_ref(mailbox_.notes->answered);
  }
}

bool HostPools::await(int64_t round) const {
  using Clock = std::chrono::steady_clock;
  Mailbox::Notes& notes = *mailbox_.notes;
  for (Clock::time_point since = Clock::now();;) {
    const int64_t expected = expected_;
    if (std::atomic_ref(notes.closed) != 0) return false;
    if (std::cmp_greater_equal(std::atomic_ref(notes.asked).load(), round)) return true;
    if (expected < round) {
      expected_.wait(expected);
      since = Clock::now();
    } else if (Clock::now() - since < kSpinning) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

void HostPools::answer(int64_t pool) const {
  const Mailbox::Notes& notes = *mailbox_.notes;
  const Ffns& weights = *experts_in(notes).pools[pool];
  const int64_t hidden = weights.shape().hidden;
  const View<float, 2> in(mailbox_.in, {notes.tokens, hidden});
  const View<float, 3> out(mailbox_.out, {notes.tokens, notes.top_k, hidden});
  devices_[pool]->ops().run(
      RunExperts{.in = Activations<2>(in),
                 .slots = {mailbox_.slots, {notes.tokens, notes.top_k}},
                 .weights = &weights,
                 .first_slot = static_cast<int32_t>(split_.pool_slots(pool).first),
                 .out = out});
}

void HostPools::check() const {
  if (const std::scoped_lock lock(failure_mutex_); !failure_.empty()) throw failure(failure_);
  if (mailbox_.notes == nullptr) return;
  const float late = std::atomic_ref(mailbox_.notes->late_seconds);
  if (late == 0) return;
  throw failure(
      fmt::format("the CPU did not run the experts of MoE layer {} on {} rows in {:g} s",
                  experts_in(*mailbox_.notes).number, mailbox_.notes->tokens, late),
      "see that the host is not swapping and that --kt-cpuinfer asks for no more cores than are "
      "free; if it is only slow, raise --watchdog-timeout");
}

}  // namespace shoal::offload
