#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "compute/cuda/tensor_map.h"
#include "compute/ops/fabric.h"

namespace shoal::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int64_t kMaxSharedBytes = 232'448;  // Of one block on sm_90.
inline constexpr size_t kMaxArgumentBytes = 4096;    // Drivers before 530 take no more.

struct Grid {
  int64_t x = 1;
  int64_t y = 1;  // y and z go up to 65,535.
  int64_t z = 1;
  int32_t cluster = 1;  // This many neighbours in x run together, and reach each other's memory.
};

struct Launch {
  const void* entry = nullptr;  // From entry_point() in simt.h.
  Grid grid;
  int threads = 0;
  int shared_bytes = 0;
  std::span<const std::byte> argument;  // Copied before launch() returns.
  const char* range = nullptr;          // Its name in a profile, if one is being taken.
  void** parameters = nullptr;          // A library's kernel takes these in place of `argument`.
};

// Device memory whose addresses outlast it. See Device::release().
class Arena {
 public:
  virtual ~Arena() = default;
  virtual std::byte* allocate(int64_t bytes) = 0;  // Zeroed. It lasts as long as the arena.
  virtual void release() = 0;
  virtual void restore() = 0;
};

class Queue;

// One GPU and one stream on it: all that the back end asks of CUDA. Failures throw an Error.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::string description() const = 0;
  virtual int multiprocessors() const = 0;
  virtual bool launches_early() const = 0;  // Whether dependent launches are on.
  // `call` comes before all that uses the stream and is no launch(): copies, fences, graphs, NCCL's
  // calls and the release of memory.
  virtual void before_other_work(std::function<void()> call) = 0;

  // Both give zeroed memory. Pinned memory is the host's, and kernels may write to it.
  virtual Buffer allocate(int64_t bytes) = 0;
  virtual Buffer allocate_pinned(int64_t bytes) = 0;
  virtual Buffer pin(std::byte* memory, int64_t bytes) = 0;  // See Device::map_host().
  virtual std::unique_ptr<Arena> make_arena() = 0;

  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual TensorMap map(const BoxedArray& array) const = 0;  // Host work alone.
  // The kernel may start before the last one ends, and must wait_for_earlier_kernels().
  virtual void launch(const Launch& launch) = 0;
  // `call` queues a library's kernels on the cudaStream_t that it is given.
  virtual void launch_library(const std::function<void(void* stream)>& call) = 0;
  virtual std::unique_ptr<Fence> make_fence() = 0;
  // Records what `calls` queues without running it, and returns a function that queues it.
  virtual std::function<void()> capture(const std::function<void()>& calls) = 0;
  // Starts or stops a profiler that is attached. Safe on a second thread.
  virtual void set_profiling(bool on) = 0;
  // Joins a replica's GPUs, of which each attention group has `group_ranks`.
  virtual std::unique_ptr<Fabric> connect(Queue& queue, Bootstrap& bootstrap, int64_t group_ranks,
                                          bool small_sums) = 0;
};

}  // namespace shoal::cuda
