#include "compute/offload/offload_device.h"

#include <optional>

#include "base/error.h"
#include "compute/offload/expert_mover.h"
#include "compute/ops/forwarding_device.h"

namespace shoal {
namespace offload {
namespace {

RunExperts rows_of(RunExperts call, int64_t first, int64_t count) {
  call.slots = call.slots.rows(first, count);
  call.out = call.out.rows(first, count);
  if (call.in_rows.data != nullptr) {
    call.in_rows = call.in_rows.rows(first, count);
  } else {
    if (call.in.data != nullptr) call.in = call.in.rows(first, count);
    call.rounded = call.rounded.rows(first, count);
  }
  return call;
}

class OffloadDevice final : public ForwardingDevice<OffloadDevice> {
 public:
  OffloadDevice(OffloadParts parts, const ExpertSplit& split)
      : ForwardingDevice(std::move(parts.gpu)),
        split_(split),
        patience_seconds_(static_cast<float>(parts.patience_seconds)),
        map_panels_(std::move(parts.map_panels)),
        ops_(std::move(parts.ops)),
        pools_(std::move(parts.pools), split),
        sizing_(inner_->sizing(), pools_.device(0).sizing(), split) {}

  std::string description() const override {
    return fmt::format("{}; offloaded experts on {} x ({})", inner_->description(), split_.pools,
                       pools_.device(0).description());
  }
  const Sizing& sizing() const override { return sizing_; }
  int64_t host_bytes() const { return pools_.allocated_bytes() + mailbox_bytes_; }

  void reserve(const Workload& workload) override {
    sizing_.check_supported(workload);
    inner_->reserve(workload);
    buffers_ = sizing_.buffers(workload);
    const auto [notes, slots, in, out] = buffers_.mailbox_bytes();
    mailbox_bytes_ = notes + slots + in + out;
    mailbox_memory_ = inner_->allocate_staging(mailbox_bytes_);
    state_ = inner_->allocate(Mailbox::kStateBytes);
    std::byte* first = mailbox_memory_.get();
    mailbox_ = {reinterpret_cast<Mailbox::Notes*>(first), reinterpret_cast<int32_t*>(first + notes),
                reinterpret_cast<float*>(first + notes + slots),
                reinterpret_cast<float*>(first + notes + slots + in), state_.get()};
    mover_.emplace(*inner_, *ops_, sizing_, workload);
    pools_.start(sizing_, workload, mailbox_);
  }

  using ForwardingDevice::pack;
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    if (!split_.applies_to(shape)) return inner_->pack(shape, read);
    auto packed = std::make_unique<Experts>(shape, *this);
    LayerExperts& layer = packed->layer;
    if (split_.resident > 0)
      layer.resident = inner_->pack(with_count(shape, split_.resident), read);
    packed->host = &pools_.pack(shape, read);
    layer.maps = map_panels_(*packed->host->pools[0]);
    const int64_t each = sizing_.host_bytes_each(shape);
    for (const std::unique_ptr<Ffns>& share : packed->host->pools) {
      std::byte* first = share->memory_of(0).at(0).data();
      for (int64_t index = 0; index < share->shape().count; ++index) {
        layer.offloaded.push_back(share->memory_of(index).at(0));
        SHOAL_CHECK(layer.offloaded.back().data() == first + index * each &&
                    std::ssize(layer.offloaded.back()) == each);
      }
      if (split_.stream_tokens > 0 || split_.swaps_per_step > 0)
        packed->pinned.push_back(inner_->map_host(first, share->shape().count * each));
    }
    return packed;
  }

  using ForwardingDevice::repack;
  void repack(Ffns& packed, const FfnReader& read) override {
    if (!split_.applies_to(packed.shape())) return inner_->repack(packed, read);
    const auto& experts = static_cast<const Experts&>(packed);
    if (experts.layer.resident) inner_->repack(*experts.layer.resident, read);
    pools_.repack(*experts.host, read);
  }

  void download(void* host, const void* device, int64_t bytes) override {
    receive();
    inner_->download(host, device, bytes);
  }

  std::unique_ptr<Fence> make_fence() override {
    return std::make_unique<CheckingFence>(inner_->make_fence(), *this);
  }

  std::function<void()> capture(std::function<void()> calls) override {
    receive();
    captured_rounds_ = 0;
    std::function<void()> graph;
    try {
      graph = inner_->capture([this, calls = std::move(calls)] {
        calls();
        receive();
      });
    } catch (...) {
      captured_rounds_.reset();
      unreceived_.reset();
      throw;
    }
    const int64_t rounds = std::exchange(captured_rounds_, std::nullopt).value_or(0);
    return [this, graph, rounds] { queue_rounds(rounds, graph); };
  }

  void watch(const auto& op) {
    receive();
    forward(op);
  }
  void watch(const FeedForward& op) { forward(op); }
  void watch(const Linear& op) { forward(op); }
  void watch(const Gate& op) { forward(op); }

  void watch(const RunExperts& op) {
    receive();
    const FfnShape& shape = op.weights->shape();
    if (!split_.applies_to(shape)) return forward(op);
    const auto& experts = static_cast<const Experts&>(*op.weights);
    RunExperts resident = op;
    resident.weights = experts.layer.resident.get();
    RunExperts offloaded = op;
    offloaded.first_slot += static_cast<int32_t>(split_.resident);
    const auto [rows, top_k] = op.slots.shape;
    const bool dispatched = op.in_rows.data != nullptr;

    const int64_t tokens = dispatched ? op.routed_tokens : rows;
    if (split_.stream_tokens > 0 && tokens >= split_.stream_tokens && !captured_rounds_) {
      if (resident.weights != nullptr) forward(resident);
      return mover().stream(offloaded, shape, experts.layer);
    }
    const int64_t room = std::min(buffers_.in_rows, buffers_.choices / top_k);
    SHOAL_CHECK(room > 0 && shape.hidden <= buffers_.hidden, "the call is not in the workload");
    for (int64_t first = 0; first < rows; first += room) {
      const HostRound round =
          send(rows_of(offloaded, first, std::min(room, rows - first)), experts);
      if (first == 0 && resident.weights != nullptr) forward(resident);
      // The exchange reads dispatched rows by calls that do not come here.
      if (dispatched || first + room < rows) {
        receive(round);
      } else {
        unreceived_ = round;
      }
    }
  }

 private:
  struct Experts final : SplitFfns {
    Experts(const FfnShape& shape, OffloadDevice& owner) : SplitFfns(shape), device(owner) {}

    void swap(int64_t resident_slot, int64_t offloaded_slot) const override {
      const ExpertSplit& split = device.split_;
      SHOAL_CHECK(split.swaps_per_step > 0 && resident_slot >= 0 && resident_slot < split.resident);
      device.receive();
      device.mover().swap(layer, resident_slot, offloaded_slot - split.resident);
    }

    OffloadDevice& device;
    const HostExperts* host = nullptr;
    LayerExperts layer;
    std::vector<Buffer> pinned;
  };

  class CheckingFence final : public Fence {
   public:
    CheckingFence(std::unique_ptr<Fence> fence, OffloadDevice& device)
        : fence_(std::move(fence)), device_(device) {}

    void record() override {
      device_.receive();
      fence_->record();
    }
    void wait() override {
      fence_->wait();
      device_.pools_.check();
    }

   private:
    std::unique_ptr<Fence> fence_;
    OffloadDevice& device_;
  };

  ExpertMover& mover() {
    SHOAL_CHECK(mover_.has_value(), "no workload is reserved");
    return *mover_;
  }

  // The threads are told first, since a launch may block until the GPU has got past these rounds.
  void queue_rounds(int64_t rounds, const std::function<void()>& queue) {
    if (rounds > 0) pools_.expect(rounds);
    try {
      queue();
    } catch (...) {
      pools_.expect(-rounds);
      throw;
    }
  }

  HostRound send(const RunExperts& call, const Experts& experts) {
    const HostRound round{call, static_cast<int32_t>(split_.offloaded()),
                          static_cast<int32_t>(experts.shape().hidden), mailbox_};
    if (captured_rounds_) ++*captured_rounds_;
    queue_rounds(captured_rounds_ ? 0 : 1, [&] { ops_->run(SendToHost{round, experts.host}); });
    return round;
  }

  void receive(const HostRound& round) {
    ops_->run(ReceiveFromHost{round, static_cast<int32_t>(split_.pools), patience_seconds_});
  }

  void receive() {
    if (!unreceived_) return;
    const HostRound round = *unreceived_;
    unreceived_.reset();
    receive(round);
  }

  const ExpertSplit split_;
  const float patience_seconds_;
  const decltype(OffloadParts::map_panels) map_panels_;
  std::unique_ptr<OffloadOps> ops_;
  // The pools close before these are freed, which waits for the GPU.
  Buffer mailbox_memory_;
  Buffer state_;
  std::optional<ExpertMover> mover_;
  HostPools pools_;
  SplitSizing sizing_;
  SplitSizing::Buffers buffers_;
  Mailbox mailbox_;
  int64_t mailbox_bytes_ = 0;
  std::optional<HostRound> unreceived_;
  std::optional<int64_t> captured_rounds_;  // Set during a capture.
};

}  // namespace
}  // namespace offload

std::unique_ptr<Device> make_offload_device(OffloadParts parts, const ExpertSplit& split) {
  SHOAL_CHECK(split.slots > 1 && split.offloaded() > 0);
  return std::make_unique<offload::OffloadDevice>(std::move(parts), split);
}

int64_t host_bytes_of(const Device& offload_device) {
  return dynamic_cast<const offload::OffloadDevice&>(offload_device).host_bytes();
}

}  // namespace shoal
