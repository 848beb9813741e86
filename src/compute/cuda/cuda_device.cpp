#include "compute/cuda/cuda_device.h"

#include <map>
#include <utility>

#include "compute/cuda/comm/exchange.h"
#include "compute/cuda/copy_stream.h"
#include "compute/cuda/cuda_ops.h"
#include "compute/cuda/offload/offload.h"
#include "compute/cuda/queue.h"
#include "compute/cuda/weight_packer.h"

namespace shoal::cuda {
namespace {

class FaultNamingFence final : public Fence {
 public:
  FaultNamingFence(std::unique_ptr<Fence> fence, const Queue& queue)
      : fence_(std::move(fence)), queue_(queue) {}

  void record() override {
    queue_.naming_faults([&] { fence_->record(); });
  }
  void wait() override { queue_.await(*fence_); }

 private:
  std::unique_ptr<Fence> fence_;
  const Queue& queue_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(std::unique_ptr<Runtime> runtime, const CudaOptions& options)
      : runtime_(std::move(runtime)),
        fa3_(options.fa3),
        deep_gemm_(options.deep_gemm_failed ? DeepGemmUse{} : options.deep_gemm),
        sizing_(options.deep_gemm) {
    queue_.forced_cut = options.forced_cut;
  }

  std::string description() const override { return runtime_->description(); }
  const Sizing& sizing() const override { return sizing_; }
  Ops& ops() override { return ops_; }
  ExchangeOps& exchange_ops() override { return exchange_ops_; }

  Buffer allocate(int64_t bytes) override {
    if (bytes == 0) return nullptr;
    Buffer memory = region_ == Region::kLasting
                        ? runtime_->allocate(bytes)
                        : Buffer(arena(region_).allocate(bytes), [](std::byte*) {});
    allocated_bytes_ += round_up(bytes, kAllocationAlignment);
    return memory;
  }

  Buffer allocate_staging(int64_t bytes) override {
    return bytes == 0 ? nullptr : runtime_->allocate_pinned(bytes);
  }

  Buffer map_host(std::byte* memory, int64_t bytes) override {
    return runtime_->pin(memory, bytes);
  }

  void reserve(const Workload& workload) override {
    sizing_.check_supported(workload);
    const int64_t bytes = sizing_.scratch_bytes(workload);
    queue_.set_scratch(allocate(bytes), bytes);
    ops_.set_workload(workload, fa3_, deep_gemm_);
  }

  int64_t allocated_bytes() const override { return allocated_bytes_; }
  void allocate_in(Region region) override { region_ = region; }
  void release(Region region) override { arena(region).release(); }
  void restore(Region region) override { arena(region).restore(); }

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    return packer_.pack(shape, read);
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    return packer_.pack(shape, read);
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read) override {
    return packer_.pack(shape, read);
  }
  void repack(Matrix& packed, const MatrixReader& read) override {
    packer_.write(static_cast<PackedMatrix&>(packed), read);
  }
  void repack(Ffns& packed, const FfnReader& read) override {
    packer_.write(static_cast<PackedFfns&>(packed), read);
  }
  void repack(MlaUp& packed, const MatrixReader& read) override {
    packer_.write(static_cast<PackedMlaUp&>(packed), read);
  }

  void upload(void* device, const void* host, int64_t bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, int64_t bytes) override {
    copy(host, device, bytes);
  }
  std::function<void()> copy_aside(std::span<const StridedCopy> copies) override {
    return copies_.copy(copies);
  }

  std::unique_ptr<Fence> make_fence() override {
    return std::make_unique<FaultNamingFence>(runtime_->make_fence(), queue_);
  }

  std::function<void()> capture(std::function<void()> calls) override {
    return queue_.capture(calls);
  }

  std::unique_ptr<Fabric> connect(Bootstrap& bootstrap, int64_t group_ranks, bool small_sums) {
    return runtime_->connect(queue_, bootstrap, group_ranks, small_sums);
  }

  void set_profiling(bool on) { queue_.set_profiling(on); }
  std::unique_ptr<OffloadOps> offload_ops() { return make_offload_ops(queue_); }

 private:
  void copy(void* to, const void* from, int64_t bytes) {
    if (bytes > 0) queue_.naming_faults([&] { runtime_->copy(to, from, bytes); });
  }

  Arena& arena(Region region) {
    std::unique_ptr<Arena>& arena = arenas_[region];
    if (!arena) arena = runtime_->make_arena();
    return *arena;
  }

  std::unique_ptr<Runtime> runtime_;
  std::map<Region, std::unique_ptr<Arena>> arenas_;
  Region region_ = Region::kLasting;
  bool fa3_;
  DeepGemmUse deep_gemm_;
  CudaSizing sizing_;
  Queue queue_{*runtime_};
  CudaOps ops_{queue_};
  CudaExchangeOps exchange_ops_{queue_};
  CopyStream copies_{queue_};
  WeightPacker packer_{*this};
  int64_t allocated_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> make_device(std::unique_ptr<Runtime> runtime, const CudaOptions& options) {
  return std::make_unique<CudaDevice>(std::move(runtime), options);
}

std::unique_ptr<Fabric> connect_devices(Device& device, Bootstrap& bootstrap, int64_t group_ranks,
                                        bool small_sums) {
  return static_cast<CudaDevice&>(device).connect(bootstrap, group_ranks, small_sums);
}

void set_profiling(Device& device, bool on) { static_cast<CudaDevice&>(device).set_profiling(on); }

std::unique_ptr<OffloadOps> offload_ops_of(Device& device) {
  return static_cast<CudaDevice&>(device).offload_ops();
}

}  // namespace shoal::cuda
