#pragma once

// Loads the CUDA back end at run time, so that the program starts with no NVIDIA libraries.

#include <cstdint>
#include <filesystem>
#include <memory>

#include "ops/fabric.h"

namespace shoal {

struct CudaMemory {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // With this process's CUDA context already made.
};

// Whether the machine shows an NVIDIA GPU, usable or not. It does not start the driver.
bool nvidia_gpu_present();

// Where this program's module would be: in lib/, beside the program's own folder.
std::filesystem::path cuda_module_path();

// Both throw kUnavailable if the module, the driver or that GPU is absent, and kFailed if the
// module is broken, the driver is too old or the card is not sm_90.
std::unique_ptr<Device> open_cuda_device(const std::filesystem::path& module, int ordinal);
CudaMemory cuda_memory(const std::filesystem::path& module, int ordinal);

// Joins a replica's ranks through NCCL, which is loaded only now. `device` came from `module`.
std::unique_ptr<Fabric> connect_cuda_devices(const std::filesystem::path& module, Device& device,
                                             Bootstrap& bootstrap, int64_t group_ranks);

// What the module exports, under the name kCudaModuleSymbol. Errors cross as exceptions.
struct CudaModule {
  std::unique_ptr<Device> (*open)(int ordinal);
  CudaMemory (*memory)(int ordinal);
  std::unique_ptr<Fabric> (*connect)(Device& device, Bootstrap& bootstrap, int64_t group_ranks);
};

inline constexpr const char* kCudaModuleSymbol = "shoal_cuda_module";

}  // namespace shoal
