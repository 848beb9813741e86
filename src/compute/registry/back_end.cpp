#include "compute/registry/back_end.h"

#include <spdlog/logger.h>

#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/machine.h"
#include "compute/cpu/cpu_device.h"
#include "compute/cpu/cpu_sizing.h"
#include "compute/cuda/cuda_module.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/reference/reference_device.h"
#include "compute/reference/reference_sizing.h"
#include "compute/ucc/ucc_fabric.h"
#include "flags/flag_table.h"

namespace shoal {
namespace {

BackEnd local_gpu(const DeviceOptions& options) {
  const int ordinal = options.first_gpu;
  const std::filesystem::path module = cuda_module_path();
  BackEnd gpu = imagined_gpu(cuda_memory(module, ordinal).free_bytes);
  const auto opener = [&](bool fa3) {
    return [=] { return open_cuda_device(module, ordinal, {options.dependent_launch, fa3}); };
  };
  const bool fa3 = options.attention_backend != "shoal";
  gpu.open = opener(fa3);
  if (fa3) gpu.open_without_fa3 = opener(false);
  gpu.connect = [=](Device& device, Bootstrap& bootstrap, int64_t group_ranks) {
    return connect_cuda_devices(module, device, bootstrap, group_ranks, options.custom_all_reduce);
  };
  gpu.free_bytes = [=] { return cuda_memory(module, ordinal).free_bytes; };
  gpu.set_profiling = [module](Device& device, bool on) { set_cuda_profiling(module, device, on); };
  return gpu;
}

}  // namespace

void declare_device_flags(FlagTable& flags, DeviceOptions& device) {
  flags.section("Device", Sharing::kRanks);
  flags.choice("device=NAME", device.name, {"cuda", "cpu", "reference"}, "what to compute on")
      .refusing("xpu hpu npu musa", "that back end is not built")
      .by_default("cuda if there is a GPU")
      .shared(Sharing::kRanksAndNodes)
      .bare();
  flags.integer("base-gpu-id=N", device.first_gpu, 0, 1023, "the first GPU to use");
  flags.integer("gpu-id-step=N", device.gpu_step, 1, 1023,
                "the step from one rank's GPU to the next one's");
  flags
      .clears("disable-dependent-launch", device.dependent_launch,
              "start a CUDA kernel only when the one before it has ended")
      .shared(Sharing::kRanksAndNodes);
  flags
      .clears("disable-custom-all-reduce", device.custom_all_reduce,
              "leave small sums among a node's GPUs to NCCL too")
      .shared(Sharing::kRanksAndNodes);
  flags
      .text("attention-backend=NAME", device.attention_backend,
            "on a GPU, fa3 for FlashAttention-3 wherever it applies, or shoal for Shoal's own "
            "kernels alone")
      .shared(Sharing::kRanksAndNodes);
  flags.then([&] {
    device.attention_backend = lower_case(device.attention_backend);
    if (device.attention_backend == "fa3" || device.attention_backend == "shoal") return;
    flags.note(fmt::format("--attention-backend {} is served as fa3",
                           std::exchange(device.attention_backend, "fa3")));
  });
  flags.integer("cpu-threads=N", device.cpu_threads, 1, 1024, "threads of each CPU rank")
      .by_default("its share of the cores");
  flags
      .text("cpu-instruction-set=NAME", device.cpu_instruction_set,
            "which CPU kernels to use, such as avx2")
      .by_default("the fastest that the machine runs");
}

void declare_serving_device_flags(FlagTable& flags, DeviceOptions& device) {
  flags.section("Device", Sharing::kRanks);
  flags
      .integer("numa-node+N", device.numa_nodes, 0, 1023,
               "the NUMA node of each rank on this machine")
      .by_default("CPU ranks are spread evenly");
  flags
      .clears("skip-self-check", device.self_check,
              "start without testing the kernels, the links between ranks and the weights")
      .shared(Sharing::kRanksAndNodes);
}

bool wants_gpus(const DeviceOptions& device) {
  return device.name ? device.name == "cuda" : nvidia_gpu_present();
}

BackEnd choose_back_end(const DeviceOptions& options, int64_t node_ranks, spdlog::logger& log) {
  if (options.name == "cuda") return local_gpu(options);
  if (!options.name && nvidia_gpu_present()) {
    try {
      return local_gpu(options);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnavailable) throw;
      log.warn("using the CPU, although there is a GPU: {}", error.one_line());
    }
  }

  const Hardware host{.memory_bytes = available_memory_bytes()};
  const auto connect = [](Device&, Bootstrap& bootstrap, int64_t) {
    return connect_with_ucc(bootstrap);
  };
  if (options.name == "reference") {
    return {"reference", host, std::make_shared<ReferenceSizing>(), make_reference_device, connect};
  }
  const int share = cores_per_rank(node_ranks, options.numa_nodes);
  const CpuOptions cpu{options.cpu_threads.value_or(share), options.cpu_instruction_set};
  return {"cpu", host, std::make_shared<CpuSizing>(cpu.threads),
          [cpu] { return make_cpu_device(cpu); }, connect};
}

BackEnd imagined_gpu(int64_t memory_bytes) {
  return {"cuda", {.gpu = true, .memory_bytes = memory_bytes}, std::make_shared<CudaSizing>()};
}

GpuSurvey survey_local_gpus() { return survey_gpus(cuda_module_path()); }

}  // namespace shoal
