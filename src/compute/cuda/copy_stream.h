#pragma once

#include "compute/cuda/driver/handles.h"
#include "compute/cuda/queue.h"

namespace shoal::cuda {

// A second stream, whose copies take no SM from the main one's kernels. See Device::copy_aside().
class CopyStream {
 public:
  explicit CopyStream(Queue& queue) : queue_(queue) {}

  std::function<void()> copy(std::span<const StridedCopy> copies);

 private:
  void queue_one(const StridedCopy& copy) const;

  Queue& queue_;
  std::shared_ptr<CUstream_st> stream_;  // These three are made at the first call.
  Event may_start_;
  Event done_;
};

}  // namespace shoal::cuda
