#include "compute/cuda/copy_stream.h"

#include <algorithm>

#include "base/error.h"

namespace shoal::cuda {
namespace {

constexpr const char* kDoing = "queueing copies on a second stream";
constexpr int64_t kMostPitch = INT32_MAX;  // cudaDeviceProp::memPitch

}  // namespace

// A wait is for the event's last record before the call. So one event serves every call, and a late
// wait only covers more.
std::function<void()> CopyStream::copy(std::span<const StridedCopy> copies) {
  SHOAL_CHECK(!queue_.is_capturing());
  queue_.begin_op("{} copies on a second stream", std::ssize(copies));
  queue_.launch_library([&](void* main) {
    if (!done_) {
      stream_ = make_stream();
      may_start_ = make_event();
      done_ = make_event();
    }
    check_cuda(cudaEventRecord(may_start_.get(), static_cast<cudaStream_t>(main)), kDoing);
    check_cuda(cudaStreamWaitEvent(stream_.get(), may_start_.get(), 0), kDoing);
    for (const StridedCopy& copy : copies) queue_one(copy);
    check_cuda(cudaEventRecord(done_.get(), stream_.get()), kDoing);
  });
  return [this] {
    queue_.launch_library([&](void* main) {
      check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(main), done_.get(), 0), kDoing);
    });
  };
}

void CopyStream::queue_one(const StridedCopy& copy) const {
  const auto& [to, to_stride, from, from_stride, bytes, count] = copy;
  if (count > 1 && std::max(to_stride, from_stride) <= kMostPitch) {
    return check_cuda(cudaMemcpy2DAsync(to, to_stride, from, from_stride, bytes, count,
                                        cudaMemcpyDefault, stream_.get()),
                      kDoing);
  }
  for (int64_t run = 0; run < count; ++run) {
    check_cuda(cudaMemcpyAsync(to + run * to_stride, from + run * from_stride, bytes,
                               cudaMemcpyDefault, stream_.get()),
               kDoing);
  }
}

}  // namespace shoal::cuda
