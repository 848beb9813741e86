#include "compute/cuda/driver/cudart_runtime.h"

#include <cuda.h>
#include <fmt/ranges.h>
#include <nvtx3/nvToolsExt.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "compute/cuda/driver/arena.h"
#include "compute/cuda/driver/driver.h"
#include "compute/cuda/driver/kernel_list.h"
#include "compute/cuda/nccl/nccl_fabric.h"
#include "compute/cuda/sm90/requirements.h"

namespace shoal::cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kDependentLaunchInGraphs = 12030;  // The first driver whose graphs have such edges.

class EventFence final : public Fence {
 public:
  explicit EventFence(Stream& stream) : stream_(stream) {
    select_gpu(stream_.ordinal);
    check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
  }
  ~EventFence() override { cudaEventDestroy(event_); }

  void record() override {
    select_gpu(stream_.ordinal);
    check_cuda(cudaEventRecord(event_, stream_.for_other_work()), "recording an event");
  }

  // NCCL's kernels wait for ever on a broken link, and only the host can learn of it.
  void wait() override {
    select_gpu(stream_.ordinal);
    const Clock::time_point started = Clock::now();
    Clock::time_point checked = started;
    cudaError_t status = cudaSuccess;
    while ((status = cudaEventQuery(event_)) == cudaErrorNotReady) {
      const Clock::time_point now = Clock::now();
      // A query takes the driver's lock, which the thread that launches needs too.
      if (now - started > 1ms) std::this_thread::sleep_for(20us);
      if (now - checked < 100ms) continue;
      for (const std::function<void()>& check : stream_.network_checks) check();
      checked = now;
    }
    check_cuda(status, "waiting for the GPU");
  }

 private:
  Stream& stream_;
  cudaEvent_t event_ = nullptr;
};

class CudartRuntime final : public Runtime {
 public:
  CudartRuntime(int ordinal, bool dependent_launch)
      : gpu_(find_gpu(ordinal)), dependent_launch_(dependent_launch), stream_{ordinal} {
    // CUDA would otherwise take device memory for each kernel's code at its first launch, and might
    // wait to do so for a kernel that is itself waiting for another rank.
    for (const void* entry : kernel_list()) {
      cudaFuncAttributes unused{};
      check_cuda(cudaFuncGetAttributes(&unused, entry), "loading a kernel");
    }
    check_cuda(cudaStreamCreateWithFlags(&stream_.handle, cudaStreamNonBlocking),
               "creating a stream");
  }
  ~CudartRuntime() override { cudaStreamDestroy(stream_.handle); }

  std::string description() const override {
    const char* launches = !dependent_launch_                   ? "off"
                           : driver_ < kDependentLaunchInGraphs ? "outside graphs only"
                                                                : "on";
    return fmt::format("cuda:{}, {}, {} SMs, a driver for CUDA {}, dependent launches {}",
                       stream_.ordinal, gpu_.name, multiprocessors(), version_text(driver_),
                       launches);
  }

  int multiprocessors() const override { return gpu_.multiProcessorCount; }
  bool launches_early() const override { return dependent_launch_; }
  void before_other_work(std::function<void()> call) override {
    stream_.before_other_work = std::move(call);
  }

  Buffer allocate(int64_t bytes) override {
    select();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      throw failure(
          fmt::format("cannot allocate {} on GPU {}, which has {} free", format_bytes(bytes),
                      stream_.ordinal, format_bytes(current_memory().free_bytes)),
          "stop other programs on this GPU, or lower --max-total-tokens");
    }
    check_cuda(status, "allocating memory");
    Buffer buffer(static_cast<std::byte*>(memory), releasing_with(cudaFree));
    check_cuda(cudaMemsetAsync(memory, 0, bytes, for_other_work()), "clearing memory");
    return buffer;
  }

  Buffer allocate_pinned(int64_t bytes) override {
    select();
    void* memory = nullptr;
    check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped),
               fmt::format("pinning {} of host memory", format_bytes(bytes)));
    std::memset(memory, 0, bytes);
    return {static_cast<std::byte*>(memory), releasing_with(cudaFreeHost)};
  }

  Buffer pin(std::byte* memory, int64_t bytes) override {
    select();
    check_cuda(cudaHostRegister(memory, bytes, cudaHostRegisterMapped),
               fmt::format("pinning {} of host memory", format_bytes(bytes)));
    const auto unpin = releasing_with(cudaHostUnregister);
    Buffer pinned(memory, unpin);
    void* seen = nullptr;
    check_cuda(cudaHostGetDevicePointer(&seen, memory, 0), "mapping host memory");
    return {static_cast<std::byte*>(seen),
            [unpin, host = pinned.release()](std::byte*) { unpin(host); }};
  }

  std::unique_ptr<Arena> make_arena() override { return open_arena(stream_); }

  void copy(void* to, const void* from, int64_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, for_other_work()),
               "queueing a copy");
  }

  TensorMap map(const BoxedArray& array) const override {
    select();
    cuuint64_t sizes[BoxedArray::kRank] = {static_cast<cuuint64_t>(array.row_bytes)};
    cuuint64_t strides[BoxedArray::kRank - 1];
    cuuint32_t box[BoxedArray::kRank] = {128};
    const cuuint32_t every_element[BoxedArray::kRank] = {1, 1, 1, 1};
    for (size_t axis = 0; axis < array.outer.size(); ++axis) {
      sizes[axis + 1] = array.outer[axis].size;
      strides[axis] = array.outer[axis].stride_bytes;
      box[axis + 1] = array.outer[axis].box;
    }
    alignas(TensorMap) CUtensorMap map{};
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
    select();
    if (!prepared_.contains(launch.entry)) {
      check_cuda(cudaFuncSetAttribute(launch.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      launch.shared_bytes),
                 "giving a kernel its shared memory");
      prepared_.insert(launch.entry);
    }
    const bool dependent = std::exchange(stream_.follows_kernel, true) && dependent_launch_ &&
                           (!capturing_ || driver_ >= kDependentLaunchInGraphs);
    void* argument = const_cast<std::byte*>(launch.argument.data());
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (dependent) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.grid.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.grid.cluster), 1, 1};
    }
    const cudaLaunchConfig_t config{.gridDim = dim3(launch.grid.x, launch.grid.y, launch.grid.z),
                                    .blockDim = dim3(launch.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                    .stream = stream_.handle,
                                    .attrs = attributes,
                                    .numAttrs = count};
    if (launch.range != nullptr) nvtxRangePushA(launch.range);
    const cudaError_t status = cudaLaunchKernelExC(
        &config, launch.entry, launch.parameters != nullptr ? launch.parameters : &argument);
    if (launch.range != nullptr) nvtxRangePop();
    check_cuda(status, "launching a kernel");
  }

  void launch_library(const std::function<void(void*)>& call) override { call(for_other_work()); }

  std::unique_ptr<Fence> make_fence() override { return std::make_unique<EventFence>(stream_); }

  std::function<void()> capture(const std::function<void()>& calls) override {
    const auto graph = record(calls);
    cudaGraphExec_t instance = nullptr;
    check_cuda(cudaGraphInstantiate(&instance, graph.get(), 0), "building a graph");
    const std::shared_ptr<CUgraphExec_st> owned(instance, cudaGraphExecDestroy);
    // Takes the graph's device memory now rather than at its first launch.
    check_cuda(cudaGraphUpload(instance, stream_.handle), "uploading a graph");
    return [this, owned] {
      check_cuda(cudaGraphLaunch(owned.get(), for_other_work()), "launching a graph");
    };
  }

  void set_profiling(bool on) override {
    select();
    const char* name = on ? "cuProfilerStart" : "cuProfilerStop";
    const CUresult status = reinterpret_cast<CUresult (*)()>(driver_function(name))();
    if (status != CUDA_SUCCESS) {
      throw failure(fmt::format("CUDA error {} from {}", static_cast<int>(status), name));
    }
  }

  std::unique_ptr<Fabric> connect(Queue& queue, Bootstrap& bootstrap, int64_t group_ranks,
                                  bool small_sums) override {
    return connect_with_nccl({stream_, queue, group_ranks, small_sums}, bootstrap);
  }

 private:
  void select() const { select_gpu(stream_.ordinal); }

  cudaStream_t for_other_work() {
    select();
    return stream_.for_other_work();
  }

  std::shared_ptr<CUgraph_st> record(const std::function<void()>& calls) {
    // Thread-local, so that another thread may wait on a fence meanwhile.
    check_cuda(cudaStreamBeginCapture(for_other_work(), cudaStreamCaptureModeThreadLocal),
               "starting a capture");
    capturing_ = true;
    cudaGraph_t graph = nullptr;
    const auto end = [&] {
      capturing_ = stream_.follows_kernel = false;
      return cudaStreamEndCapture(stream_.handle, &graph);
    };
    try {
      calls();
    } catch (...) {
      if (end() == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check_cuda(end(), "ending a capture");
    return {graph, cudaGraphDestroy};
  }

  // Queued work may still use the memory. A fault in it is the next fence's to report.
  Buffer::deleter_type releasing_with(cudaError_t (*release)(void*)) {
    return [this, release](std::byte* memory) {
      cudaSetDevice(stream_.ordinal);
      try {
        stream_.for_other_work();
      } catch (const Error&) {
        stream_.unreported = std::current_exception();
      }
      cudaStreamSynchronize(stream_.handle);
      release(memory);
    };
  }

  cudaDeviceProp gpu_;
  int driver_ = driver_version();
  bool dependent_launch_;
  decltype(&cuTensorMapEncodeTiled) encode_map_ =
      reinterpret_cast<decltype(encode_map_)>(driver_function("cuTensorMapEncodeTiled"));
  Stream stream_;
  bool capturing_ = false;
  std::unordered_set<const void*> prepared_;
};

}  // namespace

std::unique_ptr<Runtime> open_runtime(int ordinal, bool dependent_launch) {
  return std::make_unique<CudartRuntime>(ordinal, dependent_launch);
}

}  // namespace shoal::cuda
