#pragma once

#include <any>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compute/cuda/cuda_sizing.h"
#include "compute/cuda/runtime.h"
#include "compute/cuda/trail.h"

namespace shoal::cuda {

struct GemmCut;

// Where ops send their kernels and find their scratch.
class Queue {
 public:
  explicit Queue(Runtime& runtime);
  ~Queue();

  bool power_of_two_scales = false;  // These two are as in the Workload.
  bool deterministic = false;
  const GemmCut* forced_cut = nullptr;  // As in CudaOptions.

  int multiprocessors() const { return multiprocessors_; }
  // While an exchange runs beside the ops, kernels that stay on their SMs leave it some.
  int usable_multiprocessors() const;
  void leave_free(int multiprocessors) { left_free_ = multiprocessors; }

  // Ops do not know their layer. But each layer writes a cache of its own, and the first forward
  // pass meets those in order.
  void enter_layer(const void* cache);
  void leave_layers();

  void begin_op(const char* format, int64_t first, int64_t second = 0, int64_t third = 0);
  const OpLabel& current_op() const { return op_; }
  Breadcrumb take_breadcrumb();
  void launch(Launch launch);
  void launch_library(const std::function<void(void* stream)>& call);  // As in Runtime.
  TensorMap map(const BoxedArray& array) const;
  std::function<void()> capture(const std::function<void()>& calls);

  // Holds the current op back, in case the next can do its work in the same kernel. Otherwise
  // `launch` runs before anything else reaches the stream.
  template <class Op>
  void hold(const Op& op, void (*launch)(Queue&, const Op&)) {
    held_ = {op, [this, op, launch] { launch(*this, op); }};
  }
  // Gives the op that is held, if it is an Op that `fits`. Its work is then the caller's.
  template <class Op>
  std::optional<Op> take_held(const auto& fits) {
    const Op* op = std::any_cast<Op>(&held_.op);
    if (op == nullptr || !fits(*op)) return std::nullopt;
    const Op taken = *op;
    held_ = {};
    return taken;
  }

  // Adds the ops that may have been running to any Error from `call`. Safe on a second thread.
  void naming_faults(const std::function<void()>& call) const;
  // Waits, naming faults. Throws PeerLost, once, if a kernel has written to waited_seconds().
  void await(Fence& fence) const;
  // Where a kernel that gives up on other ranks says how long it waited.
  float* waited_seconds() const { return &notes()->waited_seconds; }
  // While it is on, each kernel has a range that is named after its op. Safe on a second thread.
  void set_profiling(bool on);

  void set_scratch(Buffer memory, int64_t bytes);
  // The start of the scratch buffer. Throws if `layout` does not fit.
  std::byte* scratch(const ScratchLayout& layout) const;
  std::byte* gemm_scratch() const { return scratch(ScratchLayout()) - GemmScratch().bytes(); }

 private:
  // What kernels tell the host.
  struct Notes {
    int64_t last_started = 0;  // A stretch of the trail.
    float waited_seconds = 0;
  };

  struct Held {
    std::any op;
    std::function<void()> launch;
  };

  void launch_held();
  void naming_op(const std::function<void()>& call) const;
  void report_late_rows() const;
  Notes* notes() const { return reinterpret_cast<Notes*>(pinned_notes_.get()); }

  Runtime& runtime_;
  int multiprocessors_;
  int left_free_ = 0;
  Buffer pinned_notes_;
  std::atomic<bool> profiling_ = false;
  OpLabel op_;
  Held held_;
  Trail trail_;
  Breadcrumb next_;
  bool stretch_ended_ = true;
  bool capturing_ = false;
  std::vector<const void*> caches_;
  int32_t layer_ = OpLabel::kNoLayer;
  Buffer scratch_;
  int64_t scratch_bytes_ = 0;
};

// Whether one op reads exactly the rows that another writes.
inline bool same_rows(const ConstActivations<2>& read, const ConstActivations<2>& written) {
  return read.data == written.data && read.type == written.type && read.shape == written.shape &&
         read.stride == written.stride;
}

template <class T>
T* region(std::byte* scratch, int64_t offset) {
  return reinterpret_cast<T*>(scratch + offset);
}

}  // namespace shoal::cuda
