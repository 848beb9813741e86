#pragma once

// Back ends by name: "reference", "cuda", "cuda_fa3", "cuda_deep_gemm", "cpu", or "cpu_" and an
// instruction set.

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "compute/cpu/cpu_device.h"
#include "compute/cuda/cuda_module.h"
#include "compute/reference/reference_device.h"
#include "support/breadth.h"

namespace shoal {

inline constexpr std::string_view kCpuPrefix = "cpu_";

inline std::unique_ptr<Device> open_device(const std::string& name, int threads = 1) {
  if (name == "reference") return make_reference_device();
  if (name == "cuda") return open_cuda_device(cuda_module_path(), 0);
  if (name == "cuda_fa3") return open_cuda_device(cuda_module_path(), 0, {.fa3 = true});
  if (name == "cuda_deep_gemm") {
    return open_cuda_device(cuda_module_path(), 0, {.deep_gemm = {true, true, true}});
  }
  if (name == "cpu") return make_cpu_device({.threads = threads});
  return make_cpu_device({threads, name.substr(kCpuPrefix.size())});
}

inline std::optional<std::string> why_unavailable(const std::string& name) {
  try {
    open_device(name);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnavailable) throw;
    return error.what();
  }
  return std::nullopt;
}

// `others`, then the CPU back end on each instruction set that this machine has.
inline std::vector<std::string> cpu_backends_and(std::vector<std::string> others) {
  for (const std::string& set : cpu_instruction_sets()) {
    others.push_back(std::string(kCpuPrefix) + set);
  }
  return others;
}

// The reference, and the CPU's fastest and baseline instruction sets or, if asked, all of them.
inline std::vector<std::string> whole_model_backends() {
  const std::vector<std::string> all = cpu_backends_and({"reference"});
  return tests_all() ? all : std::vector<std::string>{"reference", "cpu", "cpu_baseline"};
}

}  // namespace shoal
