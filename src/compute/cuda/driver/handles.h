#pragma once

// Events and streams of the current GPU, for work beside its main stream.

#include <memory>

#include "compute/cuda/driver/driver.h"

namespace shoal::cuda {

using Event = std::shared_ptr<CUevent_st>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

inline std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

}  // namespace shoal::cuda
