#include "bench/gpu/peers/stream.h"

#include <fmt/format.h>

#include <chrono>
#include <memory>
#include <stdexcept>
#include <thread>

namespace shoal::bench {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestWait = 3s;

bool hung = false;

}  // namespace

void check_cuda(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next peer would find it.
  throw std::runtime_error(fmt::format("{}: {}", doing, cudaGetErrorString(status)));
}

bool lost_gpu() { return hung || cudaDeviceSynchronize() != cudaSuccess; }

void launch_with(cudaStream_t stream, const void* kernel, const LaunchShape& shape,
                 const void** arguments) {
  if (shape.shared_bytes > 0) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    shape.shared_bytes),
               "giving a kernel its shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = shape.cluster > 1 ? 2U : 1U};
  check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)),
             "launching a kernel");
}

Stream::Stream() {
  check_cuda(cudaSetDevice(0), "selecting the GPU");
  check_cuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "creating a stream");
}

Stream::~Stream() {
  if (hung) return;  // Freeing would wait for the kernel.
  cudaStreamSynchronize(handle_);
  for (void* array : memory_) cudaFree(array);
  cudaStreamDestroy(handle_);
}

void* Stream::allocate_bytes(size_t bytes) {
  void* array = nullptr;
  check_cuda(cudaMalloc(&array, bytes), "allocating memory");
  memory_.push_back(array);
  spoil(array, static_cast<int64_t>(bytes));
  return array;
}

void Stream::spoil(void* array, int64_t bytes) {
  check_cuda(cudaMemsetAsync(array, 0xFF, bytes, handle_), "filling memory");
}

void Stream::copy(void* to, const void* from, size_t rows, size_t row_bytes, size_t from_stride) {
  wait();  // The copy would wait with no limit.
  check_cuda(cudaMemcpy2DAsync(to, row_bytes, from, from_stride, row_bytes, rows, cudaMemcpyDefault,
                               handle_),
             "copying");
  wait();
}

// It polls as the back end's fence does, so that both end a sample equally late.
void Stream::wait() {
  const auto started = std::chrono::steady_clock::now();
  cudaError_t status = cudaSuccess;
  while ((status = cudaStreamQuery(handle_)) == cudaErrorNotReady) {
    const auto waited = std::chrono::steady_clock::now() - started;
    hung = waited > kLongestWait;
    if (hung) throw std::runtime_error("a kernel did not end");
    if (waited > 1ms) std::this_thread::sleep_for(20us);
  }
  cudaGetLastError();  // A library would take "not ready" for its own error.
  check_cuda(status, "waiting for the GPU");
}

Call Stream::capture(const Call& calls) {
  check_cuda(cudaStreamBeginCapture(handle_, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    calls();
  } catch (...) {
    if (cudaStreamEndCapture(handle_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check_cuda(cudaStreamEndCapture(handle_, &graph), "ending a capture");
  cudaGraphExec_t instance = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&instance, graph, 0);
  cudaGraphDestroy(graph);
  check_cuda(status, "building a graph");
  const std::shared_ptr<CUgraphExec_st> owned(instance, [](cudaGraphExec_t ended) {
    if (!hung) cudaGraphExecDestroy(ended);
  });
  return [this, owned] { check_cuda(cudaGraphLaunch(owned.get(), handle_), "launching a graph"); };
}

std::vector<double> Stream::time(int64_t copies, const std::function<void(int64_t)>& call,
                                 int samples) {
  const GraphQueue queue{[this](const Call& calls) { return capture(calls); }, [this] { wait(); }};
  return sample_in_graph(queue, copies, call, samples);
}

}  // namespace shoal::bench
