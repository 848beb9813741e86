// The Runtime on a real GPU, and the module's one export.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fmt/ranges.h>

#include <bit>
#include <cstring>
#include <string_view>
#include <unordered_set>

#include "backend/cuda/cuda_device.h"
#include "backend/cuda/cuda_module.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/kernel_list.h"
#include "backend/cuda/sm90/nccl_fabric.h"
#include "backend/cuda/sm90/requirements.h"
#include "base/error.h"
#include "base/units.h"

namespace shoal::cuda {
namespace {

std::string describe(cudaError_t status) {
  return fmt::format("{} ({})", cudaGetErrorString(status), cudaGetErrorName(status));
}

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  throw failure(fmt::format("CUDA failed while {}: {}", doing, describe(status)),
                "check the GPU with `nvidia-smi -q`, and report this message if it is healthy");
}

// The current GPU belongs to the thread, and a Device may move between threads.
void select(int ordinal) { check(cudaSetDevice(ordinal), "selecting the GPU"); }

cudaDeviceProp find_gpu(int ordinal) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess) driver = 0;
  require_driver(driver, CUDART_VERSION);

  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) {
    count = 0;
  } else {
    check(status, "starting the driver");
  }
  require_ordinal(ordinal, count);

  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, ordinal), "reading the GPU's properties");
  require_hopper(ordinal, gpu.name, gpu.major, gpu.minor);
  select(ordinal);
  return gpu;
}

CudaMemory current_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
}

// Through the runtime, so that the module loads where there is no driver.
auto find_map_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                         cudaEnableDefault, nullptr),
        "looking for the driver's tensor maps");
  if (function == nullptr) throw failure("the driver has no tensor maps", "update the driver");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

class EventFence final : public Fence {
 public:
  EventFence(int ordinal, cudaStream_t stream) : ordinal_(ordinal), stream_(stream) {
    select(ordinal_);
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
  }
  ~EventFence() override { cudaEventDestroy(event_); }

  void record() override {
    select(ordinal_);
    check(cudaEventRecord(event_, stream_), "recording an event");
  }

  void wait() override {
    select(ordinal_);
    check(cudaEventSynchronize(event_), "waiting for the GPU");
  }

 private:
  int ordinal_;
  cudaStream_t stream_;
  cudaEvent_t event_ = nullptr;
};

class CudartRuntime final : public Runtime {
 public:
  explicit CudartRuntime(int ordinal) : ordinal_(ordinal), gpu_(find_gpu(ordinal)) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
    // CUDA would otherwise take device memory for each kernel's code at its first launch.
    for (const void* entry : kernel_list()) {
      cudaFuncAttributes unused{};
      check(cudaFuncGetAttributes(&unused, entry), "loading a kernel");
    }
  }
  ~CudartRuntime() override { cudaStreamDestroy(stream_); }

  std::string description() const override {
    return fmt::format("cuda:{}, {}, {} SMs", ordinal_, gpu_.name, multiprocessors());
  }

  int multiprocessors() const override { return gpu_.multiProcessorCount; }

  Buffer allocate(int64_t bytes) override {
    select(ordinal_);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      throw failure(
          fmt::format("cannot allocate {} on GPU {}, which has {} free", format_bytes(bytes),
                      ordinal_, format_bytes(current_memory().free_bytes)),
          "stop other programs on this GPU, or lower --max-total-tokens");
    }
    check(status, "allocating memory");
    Buffer buffer(static_cast<std::byte*>(memory), releasing_with(cudaFree));
    check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing memory");
    return buffer;
  }

  Buffer allocate_pinned(int64_t bytes) override {
    select(ordinal_);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped),
          fmt::format("pinning {} of host memory", format_bytes(bytes)));
    std::memset(memory, 0, bytes);
    return {static_cast<std::byte*>(memory), releasing_with(cudaFreeHost)};
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    select(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "queueing a copy");
  }

  TensorMap map(const BoxedArray& array) const override {
    select(ordinal_);
    cuuint64_t sizes[BoxedArray::kRank] = {static_cast<cuuint64_t>(array.row_bytes)};
    cuuint64_t strides[BoxedArray::kRank - 1];
    cuuint32_t box[BoxedArray::kRank] = {128};
    const cuuint32_t every_element[BoxedArray::kRank] = {1, 1, 1, 1};
    for (size_t axis = 0; axis < array.outer.size(); ++axis) {
      sizes[axis + 1] = array.outer[axis].size;
      strides[axis] = array.outer[axis].stride_bytes;
      box[axis + 1] = array.outer[axis].box;
    }
    CUtensorMap map{};
    const CUresult status =
        encode_map_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, BoxedArray::kRank,
                    const_cast<std::byte*>(array.data), sizes, strides, box, every_element,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw failure(fmt::format("CUDA error {} for a tensor map of sizes {}, strides {} and box {}",
                                static_cast<int>(status), sizes, strides, box),
                    "report this message");
    }
    return std::bit_cast<TensorMap>(map);
  }

  void launch(const Launch& launch) override {
    select(ordinal_);
    if (prepared_.insert(launch.entry).second) {
      check(cudaFuncSetAttribute(launch.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 launch.shared_bytes),
            "giving a kernel its shared memory");
    }
    void* argument = const_cast<std::byte*>(launch.argument.data());
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = dim3(launch.grid.x, launch.grid.y, launch.grid.z),
                                    .blockDim = dim3(launch.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                    .stream = stream_,
                                    .attrs = &early,
                                    .numAttrs = 1};
    check(cudaLaunchKernelExC(&config, launch.entry, &argument), "launching a kernel");
  }

  std::unique_ptr<Fence> make_fence() override {
    return std::make_unique<EventFence>(ordinal_, stream_);
  }

  std::function<void()> capture(const std::function<void()>& calls) override {
    select(ordinal_);
    // Thread-local, so that another thread may wait on a fence meanwhile.
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting a capture");
    cudaGraph_t graph = nullptr;
    try {
      calls();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph), "ending a capture");
    cudaGraphExec_t instance = nullptr;
    const cudaError_t status = cudaGraphInstantiate(&instance, graph, 0);
    cudaGraphDestroy(graph);
    check(status, "building a graph");
    const std::shared_ptr<CUgraphExec_st> owned(instance, cudaGraphExecDestroy);
    // Takes the graph's device memory now rather than at its first launch.
    check(cudaGraphUpload(instance, stream_), "uploading a graph");
    return [this, owned] {
      select(ordinal_);
      check(cudaGraphLaunch(owned.get(), stream_), "launching a graph");
    };
  }

  std::unique_ptr<Fabric> connect(Queue& queue, Bootstrap& bootstrap,
                                  int64_t group_ranks) override {
    return connect_with_nccl({ordinal_, stream_, queue, group_ranks}, bootstrap);
  }

 private:
  // Queued work may still use the memory. A fault in it is the next fence's to report.
  Buffer::deleter_type releasing_with(cudaError_t (*release)(void*)) {
    return [this, release](std::byte* memory) {
      cudaSetDevice(ordinal_);
      cudaStreamSynchronize(stream_);
      release(memory);
    };
  }

  int ordinal_;
  cudaDeviceProp gpu_;
  decltype(&cuTensorMapEncodeTiled) encode_map_ = find_map_encoder();
  cudaStream_t stream_ = nullptr;
  std::unordered_set<const void*> prepared_;
};

std::unique_ptr<Device> open(int ordinal) {
  return make_device(std::make_unique<CudartRuntime>(ordinal));
}

CudaMemory memory(int ordinal) {
  find_gpu(ordinal);
  return current_memory();
}

}  // namespace
}  // namespace shoal::cuda

extern "C" const shoal::CudaModule shoal_cuda_module{shoal::cuda::open, shoal::cuda::memory,
                                                     shoal::cuda::connect_devices};
