#include "compute/cpu/cpu_device.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"
#include "compute/cpu/cpu_sizing.h"
#include "compute/cpu/packing.h"
#include "compute/host/host_device.h"

namespace shoal {
namespace cpu {
namespace {

class CpuDevice final : public HostDevice {
 public:
  CpuDevice(const Kernels& kernels, const CpuOptions& options)
      : pool_(options.threads, options.on_loop), kernels_(kernels), sizing_(options.threads) {}

  std::string description() const override {
    return fmt::format("cpu, {}, {} thread{}", kernels_.instruction_set, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  const Sizing& sizing() const override { return sizing_; }
  Ops& ops() override { return ops_; }

  void reserve(const Workload& workload) override {
    scratch_memory_ = allocate(sizing_.scratch_bytes(workload));
    scratch_ = Scratch::lay_out(workload, pool_.threads(), scratch_memory_.get());
  }

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    return packer_.pack(shape, read, allocate(sizing_.packed_bytes(shape)));
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    return packer_.pack(shape, read, allocate(sizing_.packed_bytes(shape)));
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read) override {
    return packer_.pack(shape, read, allocate(sizing_.packed_bytes(shape)));
  }
  void repack(Matrix& packed, const MatrixReader& read) override {
    pack_over<PackedMatrix>(packed, read);
  }
  void repack(Ffns& packed, const FfnReader& read) override { pack_over<PackedFfns>(packed, read); }
  void repack(MlaUp& packed, const MatrixReader& read) override {
    pack_over<PackedMlaUp>(packed, read);
  }

 private:
  template <class Own>
  void pack_over(auto& packed, const auto& read) {
    packer_.pack(packed.shape(), read, {static_cast<Own&>(packed).memory.get(), [](std::byte*) {}});
  }

  ThreadPool pool_;
  Kernels kernels_;
  CpuSizing sizing_;
  Buffer scratch_memory_;
  Scratch scratch_;
  Packer packer_{kernels_, pool_};
  CpuOps ops_{{kernels_, pool_, scratch_}};
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::runnable_kernels()) {
    names.emplace_back(kernels.instruction_set);
  }
  return names;
}

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options) {
  if (options.threads < 1) {
    throw invalid(fmt::format("the CPU cannot run on {} threads", options.threads),
                  "use --cpu-threads 1 or more");
  }
  for (const cpu::Kernels& kernels : cpu::runnable_kernels()) {
    if (options.instruction_set.empty() || options.instruction_set == kernels.instruction_set) {
      return std::make_unique<cpu::CpuDevice>(kernels, options);
    }
  }
  throw invalid(fmt::format("this CPU has no instruction set '{}'", options.instruction_set),
                fmt::format("use one of {}", fmt::join(cpu_instruction_sets(), ", ")));
}

}  // namespace shoal
