#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "bench/gpu/method.h"
#include "compute/cuda/cuda_module.h"

namespace shoal::bench {

struct GpuOptions {
  std::filesystem::path module;
  // Runs each call once at a small size and prints no figure, which even the emulator can do.
  bool rehearse = false;
  std::string model = "r1";
  bool deep_gemm = false;  // The back end gives it all that it takes.
  bool no_peers = false;
  std::vector<std::string> without;  // Peers whose names start so are left out.

  std::unique_ptr<Device> open_device() const {
    return open_cuda_device(module, 0, {.deep_gemm = {deep_gemm, deep_gemm, deep_gemm}});
  }

  int64_t size(int64_t real, int64_t small) const { return rehearse ? small : real; }
  // The first case alone, in a rehearsal.
  template <class Case>
  std::vector<Case> cases(std::vector<Case> all) const {
    if (rehearse) all.resize(1);
    return all;
  }
};

// The least that a call must do.
struct Cost {
  int64_t bytes = 0;
  int64_t flops = 0;
};

struct Line {
  std::string name;
  Cost cost;
  std::vector<double> seconds;
};

// Times work on the GPU, and prints it beside the speed of a copy that it measures when made.
class Stopwatch {
 public:
  explicit Stopwatch(GpuOptions options);

  const GpuOptions& options() const { return options_; }
  int64_t cold_copies(int64_t bytes) const;

  // Captures call(0) to call(copies - 1) in a graph, and gives the times of one call in replays.
  std::vector<double> time(Device& device, int64_t copies, const std::function<void(int64_t)>& call,
                           int samples = kSamples) const;
  void print(const Line& line, std::string_view ending = {}) const;
  void print(std::string_view name, const Cost& cost, std::vector<double> seconds) const {
    print({std::string(name), cost, std::move(seconds)});
  }

 private:
  GpuOptions options_;
  double copy_bytes_per_second_ = 0;
};

}  // namespace shoal::bench
