#pragma once

#include <utility>

#include "compute/ops/device.h"

namespace shoal {

// Passes every call on to another device, for one that watches or changes some of them.
// Each op goes to Watcher::watch(op), which calls forward(op).
template <class Watcher>
class ForwardingDevice : public Device, private Ops {
 public:
  Ops& ops() override { return *this; }
  ExchangeOps& exchange_ops() override { return inner_->exchange_ops(); }

  std::string description() const override { return inner_->description(); }
  bool is_host() const override { return inner_->is_host(); }
  const Sizing& sizing() const override { return inner_->sizing(); }
  Buffer allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  Buffer allocate_staging(int64_t bytes) override { return inner_->allocate_staging(bytes); }
  Buffer map_host(std::byte* memory, int64_t bytes) override {
    return inner_->map_host(memory, bytes);
  }
  void reserve(const Workload& workload) override { inner_->reserve(workload); }
  int64_t allocated_bytes() const override { return inner_->allocated_bytes(); }
  void allocate_in(Region region) override { inner_->allocate_in(region); }
  void release(Region region) override { inner_->release(region); }
  void restore(Region region) override { inner_->restore(region); }
  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    return inner_->pack(shape, read);
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    return inner_->pack(shape, read);
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read) override {
    return inner_->pack(shape, read);
  }
  void repack(Matrix& packed, const MatrixReader& read) override { inner_->repack(packed, read); }
  void repack(Ffns& packed, const FfnReader& read) override { inner_->repack(packed, read); }
  void repack(MlaUp& packed, const MatrixReader& read) override { inner_->repack(packed, read); }
  void upload(void* device, const void* host, int64_t bytes) override {
    inner_->upload(device, host, bytes);
  }
  void download(void* host, const void* device, int64_t bytes) override {
    inner_->download(host, device, bytes);
  }
  std::function<void()> copy_aside(std::span<const StridedCopy> copies) override {
    return inner_->copy_aside(copies);
  }
  std::unique_ptr<Fence> make_fence() override { return inner_->make_fence(); }
  std::function<void()> capture(std::function<void()> calls) override {
    return inner_->capture(std::move(calls));
  }

 private:
  friend Watcher;

  explicit ForwardingDevice(std::unique_ptr<Device> inner) : inner_(std::move(inner)) {}

  void forward(const auto& op) { inner_->ops().run(op); }
  void show(const auto& op) { static_cast<Watcher*>(this)->watch(op); }

  void run(const Embed& op) override { show(op); }
  void run(const AddNorm& op) override { show(op); }
  void run(const MixStreams& op) override { show(op); }
  void run(const MixSnapshots& op) override { show(op); }
  void run(const RmsNorm& op) override { show(op); }
  void run(const Gate& op) override { show(op); }
  void run(const Linear& op) override { show(op); }
  void run(const FeedForward& op) override { show(op); }
  void run(const AddLowRank& op) override { show(op); }
  void run(const GatherRows& op) override { show(op); }
  void run(const MergeRows& op) override { show(op); }
  void run(const MlaStore& op) override { show(op); }
  void run(const MlaAbsorb& op) override { show(op); }
  void run(const MlaDecode& op) override { show(op); }
  void run(const MlaValues& op) override { show(op); }
  void run(const MlaPrefill& op) override { show(op); }
  void run(const QkSquares& op) override { show(op); }
  void run(const QkNorm& op) override { show(op); }
  void run(const GqaStore& op) override { show(op); }
  void run(const GqaAttention& op) override { show(op); }
  void run(const WindowStore& op) override { show(op); }
  void run(const PoolKeys& op) override { show(op); }
  void run(const WindowAttention& op) override { show(op); }
  void run(const IndexStore& op) override { show(op); }
  void run(const IndexSelect& op) override { show(op); }
  void run(const ShortConv& op) override { show(op); }
  void run(const DeltaRule& op) override { show(op); }
  void run(const LookUpNgrams& op) override { show(op); }
  void run(const AddNgrams& op) override { show(op); }
  void run(const Route& op) override { show(op); }
  void run(const RunExperts& op) override { show(op); }
  void run(const Combine& op) override { show(op); }
  void run(const Sample& op) override { show(op); }
  void run(const Logprobs& op) override { show(op); }
  void run(const AcceptDrafts& op) override { show(op); }
  void run(const WidenLogits& op) override { show(op); }

  std::unique_ptr<Device> inner_;
};

}  // namespace shoal
