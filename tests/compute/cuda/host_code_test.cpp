// The code that calls CUDA's runtime, NCCL and NVML, against their stand-ins.

#include <gmock/gmock.h>

#include <cstring>
#include <thread>

#include "compute/cuda/cuda_device.h"
#include "compute/cuda/driver/cudart_runtime.h"
#include "compute/cuda/driver/driver.h"
#include "compute/cuda/driver/survey.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/lone_bootstrap.h"
#include "compute/ops/expert_link.h"

namespace shoal::cuda {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::Property;
using testing::Throws;
using testing::ThrowsMessage;

// A device with a GEMM, which needs tensor maps and more shared memory than a kernel has unasked.
struct Gemm {
  static constexpr int64_t kWidth = 128;
  static constexpr int64_t kBytes = kWidth * sizeof(BF16);

  explicit Gemm(int ordinal = 0, bool dependent_launch = true)
      : device(make_device(open_runtime(ordinal, dependent_launch))) {
    device->reserve({});
    const std::vector<BF16> ones(kWidth, to_bf16(1));
    weight = device->pack(MatrixShape{{kWidth}, kWidth}, [&](int64_t) {
      return MatrixSource{reinterpret_cast<const std::byte*>(ones.data()), WeightFormat::kBF16,
                          kWidth, kWidth, 0};
    });
    memory = device->allocate(2 * kBytes);
    device->upload(memory.get(), ones.data(), kBytes);
    wait_for(*device);
  }

  Activations<2> row(int64_t index) const {
    return {memory.get() + index * kBytes, DType::kBF16, {1, kWidth}};
  }
  // Multiplies each value of row 0 by kWidth squared.
  void run_twice() const {
    device->ops().run(Linear{row(0), weight.get(), {}, row(1)});
    device->ops().run(Linear{row(1), weight.get(), {}, row(0)});
  }
  float first_value() const {
    BF16 value{};
    device->download(&value, memory.get(), sizeof(value));
    wait_for(*device);
    return to_float(value);
  }

  std::unique_ptr<Device> device;
  std::unique_ptr<Matrix> weight;
  Buffer memory;
};

void make_every_call() {
  Gemm gemm(3);
  Device& device = *gemm.device;
  current_memory();
  set_profiling(device, false);
  LoneBootstrap four(4);
  connect_devices(device, four, 2, false);  // Small sums would wait for its group.
  LoneBootstrap one(1);
  const std::unique_ptr<Fabric> fabric = connect_devices(device, one, 1);
  fabric->open_window(1024);
  const auto step = [&] {
    gemm.run_twice();
    const std::vector<Parcel> parcels = equal_parcels(1, Gemm::kBytes);
    fabric->aside(
        [&] { fabric->all_to_all(gemm.row(0).data, parcels, gemm.row(1).data, parcels); })();
    fabric->all_reduce(Team::kReplica, gemm.row(0));
  };
  const StridedCopy halves{
      gemm.row(1).data, Gemm::kBytes / 2, gemm.row(0).data, Gemm::kBytes / 2, 8, 2};
  device.copy_aside({&halves, 1})();
  step();
  device.capture(step)();
  EXPECT_EQ(gemm.first_value(), 0x1p28F);
}

class HostCode : public testing::Test {
 protected:
  void SetUp() override { reset_machine(); }
  void TearDown() override { reset_machine(); }
};

TEST_F(HostCode, EachCallThatFailsIsAnErrorThatSaysWhatWasBeingDone) {
  make_every_call();
  std::set<std::string> failed;
  for (int64_t call = 1, calls = machine().calls; call <= calls; ++call) {
    reset_machine();
    machine().failing_call = call;
    machine().computes = false;
    EXPECT_THAT(make_every_call,
                ThrowsMessage<Error>(AnyOf(ContainsRegex(" failed while .*: a planted failure"),
                                           HasSubstr("CUDA error 999"))))
        << machine().failed;
    failed.insert(machine().failed);
  }
  EXPECT_THAT(failed, IsSupersetOf({"cudaMalloc", "cudaLaunchKernelExC", "cudaStreamEndCapture",
                                    "cudaGraphLaunch", "cudaMemcpy2DAsync",
                                    "cuTensorMapEncodeTiled", "ncclCommSplit", "ncclGroupEnd",
                                    "ncclAllReduce", "ncclDevCommCreate"}));
}

// The emulator runs a stream no sooner than something waits for it.
TEST_F(HostCode, CopiesAsideFollowEarlierWorkAndHoldUpOnlyWhatAwaitsThem) {
  const Gemm gemm;
  Device& device = *gemm.device;
  const Buffer host = device.allocate_staging(Gemm::kBytes);
  const auto copied = [&] { return to_float(*reinterpret_cast<const BF16*>(host.get())); };
  device.ops().run(Linear{gemm.row(0), gemm.weight.get(), {}, gemm.row(1)});
  const StridedCopy copy{host.get(), Gemm::kBytes, gemm.row(1).data, Gemm::kBytes, Gemm::kBytes, 1};
  const std::function<void()> await = device.copy_aside({&copy, 1});
  EXPECT_EQ(gemm.first_value(), 1);
  EXPECT_EQ(copied(), 0);
  await();
  wait_for(device);
  EXPECT_EQ(copied(), Gemm::kWidth);
}

TEST_F(HostCode, AStridedCopyIsOneCallUnlessItsStrideIsPastCudasLimit) {
  constexpr int64_t kRuns = 3;
  const std::unique_ptr<Device> device = make_device(open_runtime(0, true));
  const Buffer memory = device->allocate(kRuns * 2 * kGiB);
  const Buffer host = device->allocate_staging(2 * kRuns);
  const auto calls_for = [&](std::span<const StridedCopy> copies) {
    const int64_t before = machine().calls;
    device->copy_aside(copies)();
    return machine().calls - before;
  };
  calls_for({});
  const int64_t ordering = calls_for({});
  for (const auto& [stride, calls] : {std::pair{2 * kGiB - 1, int64_t{1}}, {2 * kGiB, kRuns}}) {
    std::memcpy(host.get(), "abc...", 2 * kRuns);
    const std::array<StridedCopy, 2> there_and_back{
        {{memory.get(), stride, host.get(), 1, 1, kRuns},
         {host.get() + kRuns, 1, memory.get(), stride, 1, kRuns}}};
    EXPECT_EQ(calls_for(there_and_back), ordering + 2 * calls);
    wait_for(*device);
    EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(host.get()), 2 * kRuns), "abcabc");
  }
}

TEST_F(HostCode, ASurveyOutlivesAnyFigureThatNvmlLacks) {
  machine().gpus = 1;
  ASSERT_EQ(survey().cards.at(0).active_links, 18);
  int64_t refusals = 0;
  const int64_t calls = machine().calls;
  for (int64_t call = 1; call <= calls; ++call) {
    machine().calls = 0;
    machine().failing_call = call;
    try {
      EXPECT_EQ(survey().cards.at(0).name, "emulated H100");
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("a planted failure"));
      ++refusals;
    }
  }
  EXPECT_EQ(refusals,
            7);  // Two of CUDA's calls; starting, the driver, the count, a handle, a name.
}

TEST_F(HostCode, Driver535HasDependentLaunchesOnlyOutsideGraphs) {
  for (const auto& [driver, in_graph] : {std::pair{12020, 0}, {12030, 1}}) {
    machine().driver = driver;
    const Gemm gemm;
    machine().dependent_launches = 0;
    gemm.run_twice();
    EXPECT_EQ(machine().dependent_launches, 1);
    gemm.device->capture([&] { gemm.run_twice(); })();
    EXPECT_EQ(machine().dependent_launches, 1 + in_graph);
    EXPECT_EQ(gemm.first_value(), 0x1p28F);
  }
}

TEST_F(HostCode, DependentLaunchesCanBeTurnedOff) {
  const Gemm gemm(0, false);
  gemm.run_twice();
  EXPECT_EQ(machine().dependent_launches, 0);
  EXPECT_THAT(gemm.device->description(), HasSubstr("dependent launches off"));
}

TEST_F(HostCode, ADeviceMayMoveToAThreadThatHasSelectedNoGpu) {
  const Gemm gemm(5);
  std::jthread([&] { gemm.run_twice(); }).join();
  std::jthread([&] { EXPECT_EQ(gemm.first_value(), 0x1p14F); }).join();
}

TEST_F(HostCode, NoKernelTakesMemoryAtItsFirstLaunch) {
  const Gemm gemm;
  const int64_t before = current_memory().free_bytes;
  gemm.run_twice();
  EXPECT_EQ(current_memory().free_bytes, before);
}

TEST_F(HostCode, WhatACaptureForbidsEndsItAndLeavesTheStreamUsable) {
  const Gemm gemm;
  LoneBootstrap one(1);
  const std::unique_ptr<Fabric> fabric = connect_devices(*gemm.device, one, 1);
  const std::vector<Parcel> parcels = equal_parcels(1, Gemm::kBytes);
  const auto expect_refused = [&](const char* rule, const std::function<void()>& calls) {
    EXPECT_THAT([&] { gemm.device->capture(calls); }, ThrowsMessage<Error>(HasSubstr(rule)));
  };
  expect_refused("during a capture", [&] { gemm.device->allocate(1); });
  expect_refused("during a capture", [&] { gemm.first_value(); });
  expect_refused("not joined", [&] {
    fabric->aside(
        [&] { fabric->all_to_all(gemm.row(0).data, parcels, gemm.row(1).data, parcels); });
  });
  EXPECT_EQ(gemm.first_value(), 1);
}

TEST_F(HostCode, AGemmLeavesSmsFreeUntilTheLastExchangeBesideItIsAwaited) {
  machine().computes = false;
  const Gemm gemm;
  LoneBootstrap one(1);
  const std::unique_ptr<Fabric> fabric = connect_devices(*gemm.device, one, 1);
  constexpr int64_t kRows = 8192;
  const std::vector<BF16> zeros(Gemm::kWidth);
  const auto weight = gemm.device->pack(MatrixShape{{4096}, Gemm::kWidth}, [&](int64_t) {
    return MatrixSource{reinterpret_cast<const std::byte*>(zeros.data()), WeightFormat::kBF16, 4096,
                        Gemm::kWidth, 0};
  });
  const Buffer memory = gemm.device->allocate(2 * kRows * (4096 + Gemm::kWidth));
  const Activations<2> rows(memory.get(), DType::kBF16, {kRows, 4096 + Gemm::kWidth});
  const auto blocks = [&] {
    gemm.device->ops().run(
        Linear{rows.slice(1, 4096, Gemm::kWidth), weight.get(), {}, rows.slice(1, 0, 4096)});
    return machine().last_blocks;
  };
  EXPECT_EQ(blocks(), 132);
  const std::array waits{fabric->aside([] {}), fabric->aside([] {})};
  EXPECT_EQ(blocks(), 100);
  waits[0]();
  EXPECT_EQ(blocks(), 100);
  waits[1]();
  EXPECT_EQ(blocks(), 132);
}

TEST_F(HostCode, ABrokenLinkEndsAWaitThatNcclsKernelsWouldKeepForEver) {
  const Gemm gemm;
  LoneBootstrap one(1);
  const std::unique_ptr<Fabric> fabric = connect_devices(*gemm.device, one, 1);
  machine().faults = {"broken-link"};
  EXPECT_THAT([&] { wait_for(*gemm.device); }, ThrowsMessage<PeerLost>(HasSubstr("timed out")));
}

TEST_F(HostCode, AFullGpuOrAMissingFabricManagerHasItsRemedy) {
  const Gemm gemm;
  EXPECT_THAT(
      [&] { gemm.device->allocate(81 * kGiB); },
      ThrowsMessage<Error>(AllOf(HasSubstr("cannot allocate 81.0 GiB"), HasSubstr("free"))));
  machine().faults = {"no-fabric-manager"};
  EXPECT_THAT([] { open_runtime(0); },
              Throws<Error>(Property(&Error::remedy, HasSubstr("nvidia-fabricmanager"))));
}

}  // namespace
}  // namespace shoal::cuda
