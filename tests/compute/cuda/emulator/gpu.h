#pragma once

// The emulated GPU under the stand-ins. Work waits in its stream until the host needs it, as it may
// on a GPU. Each allocation ends at an unmapped page, and the host cannot touch device memory.

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compute/cuda/emulator/thread_block.h"

namespace shoal::cuda {

using Work = std::function<void()>;  // It throws an Error for a fault.

struct Capture {
  cudaStream_t origin = nullptr;
  std::vector<Work> nodes;  // In the order of the calls, which respects every dependency.
  std::set<cudaStream_t> members;
  std::set<cudaStream_t> unjoined;  // Those with work that the origin has not waited for.
  bool broken = false;
};

}  // namespace shoal::cuda

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  int device = 0;
  std::deque<shoal::cuda::Work> queue;
  int64_t finished = 0;
  bool ends_in_kernel = false;
  std::optional<std::string> fault;  // As on a GPU, nothing runs after one.
  std::shared_ptr<shoal::cuda::Capture> capture;
  std::optional<shoal::cuda::ThreadBlock> block;  // Runs its kernels.
  std::shared_ptr<CUstream_st> self;  // Until it is destroyed. Work that waits for it keeps it too.

  int64_t end() const { return finished + std::ssize(queue); }
};

namespace shoal::cuda {

// Every stand-in holds the lock while it runs.
class Gpu {
 public:
  enum class Kind { kDevice, kPinned };

  static Gpu& instance();
  static inline thread_local int current_device = 0;

  std::recursive_mutex lock;
  int64_t used_bytes = 0;

  int64_t free_bytes() const;
  // Null if the GPU is full. With a `file`, other processes can map the memory too.
  std::byte* allocate(int64_t bytes, Kind kind, int file = -1);
  bool release(void* memory, Kind kind);
  // Makes reserved addresses device memory, which holds anything.
  void map(std::byte* start, int64_t bytes);
  void unmap(std::byte* start, int64_t bytes);
  // What [memory, memory + bytes) lies in, if it is one allocation, or mappings that adjoin.
  std::optional<Kind> kind_of(const void* memory, int64_t bytes) const;
  // Whether it is a whole allocation that nothing has asked about, and so still holds zeros.
  bool take_if_fresh(const void* memory, int64_t bytes);

  void enqueue(cudaStream_t stream, Work work);
  void run_until(cudaStream_t stream, int64_t position);

 private:
  struct Mapping {
    std::byte* start;
    int64_t usable;  // Pages from `start`, at whose end the allocation lies.
    int64_t bytes;
    Kind kind;
    bool fresh = true;
  };

  void protect(int access) const;

  std::map<const std::byte*, Mapping> mappings_;
  int depth_ = 0;  // A stream that waits for another runs it.
};

}  // namespace shoal::cuda
