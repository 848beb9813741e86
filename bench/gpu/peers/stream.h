#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string_view>
#include <vector>

#include "bench/gpu/method.h"

namespace shoal::bench {

// Throws "<doing>: <CUDA's message>".
void check_cuda(cudaError_t status, std::string_view doing);

// Whether a kernel has faulted or hung.
bool lost_gpu();

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
};

void launch_with(cudaStream_t stream, const void* kernel, const LaunchShape& shape,
                 const void** arguments);

// A dependent launch, as ours are and as SGLang has DeepGEMM's, so the kernel must wait for the one
// before it. Nothing checks that the arguments have the sizes of the kernel's parameters.
template <class... Arguments>
void launch(cudaStream_t stream, const void* kernel, const LaunchShape& shape,
            const Arguments&... arguments) {
  const void* places[] = {static_cast<const void*>(&arguments)...};
  launch_with(stream, kernel, shape, places);
}

// One case's stream and memory.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  cudaStream_t handle() const { return handle_; }

  // Every byte is 0xFF, which is NaN in each floating type.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }
  void spoil(void* array, int64_t bytes);

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* array = allocate<T>(std::ssize(values));
    copy(array, values.data(), 1, values.size() * sizeof(T), values.size() * sizeof(T));
    return array;
  }

  // `rows` runs of `count` values that start `stride` apart.
  template <class T>
  std::vector<T> download(const T* array, int64_t count, int64_t rows = 1, int64_t stride = 0) {
    std::vector<T> values(rows * count);
    copy(values.data(), array, rows, count * sizeof(T), std::max(stride, count) * sizeof(T));
    return values;
  }

  // The last call that runs is call(copies - 1).
  std::vector<double> time(int64_t copies, const std::function<void(int64_t)>& call,
                           int samples = kSamples);

 private:
  void* allocate_bytes(size_t bytes);
  void copy(void* to, const void* from, size_t rows, size_t row_bytes, size_t from_stride);
  Call capture(const Call& calls);
  void wait();

  cudaStream_t handle_ = nullptr;
  std::vector<void*> memory_;
};

}  // namespace shoal::bench
