// A stand-in for CUDA's runtime, on the emulated GPU. It refuses what CUDA's reference forbids, and
// its error strings say which rule was broken.

#include <cstring>
#include <limits>

#include "base/error.h"
#include "compute/cuda/emulator/deep_gemm.h"
#include "compute/cuda/emulator/functions.h"
#include "compute/cuda/emulator/gpu.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/emulator/simt.h"
#include "compute/cuda/runtime.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

struct CUevent_st {
  int device = 0;
  cudaStream_t stream = nullptr;  // Of the last record.
  int64_t position = 0;
  std::shared_ptr<shoal::cuda::Capture> capture;
  bool queried = false;
};

struct CUgraph_st {
  std::vector<shoal::cuda::Work> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<shoal::cuda::Work>> nodes;
  int64_t bytes = 0;
};

namespace shoal::cuda {

namespace {

using Kind = Gpu::Kind;

constexpr size_t kSharedBytesUnasked = 48 * kKiB;
constexpr int64_t kGraphNodeBytes = 64 * kKiB;
constexpr int64_t kKernelCodeBytes = 2 * kMiB;

thread_local std::string last_reason;
thread_local std::shared_ptr<Capture> own_capture;
std::map<const void*, size_t> loaded_kernels;  // With the shared memory that each may have.
std::map<std::byte*, size_t> registered;       // Ranges of host memory.

Gpu& gpu() { return Gpu::instance(); }

cudaError_t refuse(cudaError_t status, std::string reason) {
  last_reason = std::move(reason);
  return status;
}

// Calls that may wait for the GPU end the capture that their thread has begun.
cudaError_t refuse_in_capture() {
  own_capture->broken = true;
  return refuse(cudaErrorStreamCaptureUnsupported, "the call is not allowed during a capture");
}

cudaError_t status_of(cudaStream_t stream) {
  return stream->fault ? refuse(cudaErrorLaunchFailure, *stream->fault) : cudaSuccess;
}

size_t& load(const void* kernel) {
  const auto [entry, is_new] = loaded_kernels.emplace(kernel, kSharedBytesUnasked);
  if (is_new) gpu().used_bytes += kKernelCodeBytes;
  return entry->second;
}

cudaError_t allocate(void** memory, size_t bytes, Kind kind) {
  if (own_capture) return refuse_in_capture();
  *memory = gpu().allocate(static_cast<int64_t>(bytes), kind);
  return *memory != nullptr ? cudaSuccess : refuse(cudaErrorMemoryAllocation, "out of memory");
}

// What cannot fail without a leak or a crash is not counted among the calls, and aborts.
cudaError_t release(void* memory, Kind kind) {
  const std::scoped_lock lock(gpu().lock);
  SHOAL_CHECK(gpu().release(memory, kind), "what was freed was not allocated so");
  return own_capture ? refuse_in_capture() : cudaSuccess;
}

const cudaLaunchAttribute* find_attribute(const cudaLaunchConfig_t& config,
                                          cudaLaunchAttributeID id) {
  const std::span attributes(config.attrs, config.numAttrs);
  const auto found = std::ranges::find(attributes, id, &cudaLaunchAttribute::id);
  return found != attributes.end() ? &*found : nullptr;
}

int32_t cluster_of(const cudaLaunchConfig_t& config) {
  const auto* attribute = find_attribute(config, cudaLaunchAttributeClusterDimension);
  return attribute != nullptr ? static_cast<int32_t>(attribute->val.clusterDim.x) : 1;
}

void run_grid(const cudaLaunchConfig_t& config, int32_t cluster, const EntryPoint& entry,
              const void* argument) {
  ThreadBlock& block =
      config.stream->block ? *config.stream->block : config.stream->block.emplace();
  const std::function<void(void*)> body = [&](void* shared) { entry.run(argument, shared); };
  for (int64_t z = 0; std::cmp_less(z, config.gridDim.z); ++z) {
    for (int64_t y = 0; std::cmp_less(y, config.gridDim.y); ++y) {
      for (int64_t x = 0; std::cmp_less(x, config.gridDim.x); x += cluster) {
        block.run({x, y, z, cluster}, static_cast<int>(config.blockDim.x),
                  static_cast<int>(config.dynamicSmemBytes), body);
      }
    }
  }
}

cudaError_t check_launch(const cudaLaunchConfig_t& config, const void* kernel) {
  const auto [x, y, z] = config.gridDim;
  if (std::min({x, y, z}) < 1 || x > std::numeric_limits<int32_t>::max() ||
      std::max(y, z) > 65535) {
    return refuse(cudaErrorInvalidConfiguration,
                  fmt::format("a grid of {} x {} x {} blocks is not allowed", x, y, z));
  }
  if (config.dynamicSmemBytes > load(kernel)) {
    return refuse(cudaErrorInvalidValue, "the kernel has not asked for this much shared memory");
  }
  if (x % cluster_of(config) != 0) {
    return refuse(cudaErrorInvalidClusterSize, "the grid is not whole clusters");
  }
  if (find_attribute(config, cudaLaunchAttributeProgrammaticStreamSerialization) == nullptr)
    return cudaSuccess;
  ++machine().dependent_launches;
  if (config.stream->capture && machine().driver < 12030) {
    return refuse(cudaErrorStreamCaptureUnsupported, "this driver's graphs lack such edges");
  }
  if (!config.stream->ends_in_kernel) {
    return refuse(cudaErrorInvalidValue, "a dependent launch follows what is no kernel");
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace shoal::cuda

using namespace shoal;
using namespace shoal::cuda;

#define BEGIN_CALL()                       \
  const std::scoped_lock lock(gpu().lock); \
  if (machine().fails(__func__)) return refuse(cudaErrorUnknown, "a planted failure")

// Streams and events belong to the GPU that was current when they were made.
#define BEGIN_CALL_ON(handle)                                         \
  BEGIN_CALL();                                                       \
  if ((handle) == nullptr || (handle)->device != Gpu::current_device) \
  return refuse(cudaErrorInvalidResourceHandle, "the handle is not the current GPU's")

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_reason.c_str(); }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "emulated"; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = static_cast<int>(machine().driver);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  BEGIN_CALL();
  if (machine().has("no-fabric-manager")) return refuse(cudaErrorSystemNotReady, "not ready");
  *count = static_cast<int>(machine().gpus);
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice, "no GPU");
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int /*device*/) {
  BEGIN_CALL();
  *prop = {.name = "emulated H100"};
  prop->major = 9;
  prop->multiProcessorCount = static_cast<int>(machine().multiprocessors);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= machine().gpus) return refuse(cudaErrorInvalidDevice, "no such GPU");
  Gpu::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  BEGIN_CALL();
  *total = machine().memory_mib * kMiB;
  *free = std::max<int64_t>(gpu().free_bytes(), 0);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned cudaVersion, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  BEGIN_CALL();
  if (std::cmp_greater(cudaVersion, machine().driver))
    return refuse(cudaErrorInvalidValue, "the driver is older");
  *funcPtr = driver_stand_in(symbol);
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  BEGIN_CALL();
  return allocate(devPtr, size, Kind::kDevice);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  BEGIN_CALL();
  return allocate(pHost, size, Kind::kPinned);
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  BEGIN_CALL();
  if (own_capture) return refuse_in_capture();
  auto* first = static_cast<std::byte*>(ptr);
  for (const auto [other, bytes] : registered) {
    if (first < other + bytes && other < first + size)
      return refuse(cudaErrorHostMemoryAlreadyRegistered, "a part of the range is registered");
  }
  registered[first] = size;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned /*flags*/) {
  BEGIN_CALL();
  *pDevice = pHost;
  if (registered.contains(static_cast<std::byte*>(pHost))) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "the memory is not registered");
}

cudaError_t cudaHostUnregister(void* ptr) {
  const std::scoped_lock lock(gpu().lock);
  SHOAL_CHECK(registered.erase(static_cast<std::byte*>(ptr)) == 1, "it was not registered");
  return own_capture ? refuse_in_capture() : cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) { return release(devPtr, Kind::kDevice); }
cudaError_t cudaFreeHost(void* ptr) { return release(ptr, Kind::kPinned); }

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  const auto bytes = static_cast<int64_t>(count);
  if (gpu().kind_of(devPtr, bytes) != Kind::kDevice) {
    return refuse(cudaErrorInvalidValue, "the range is not device memory");
  }
  // Tests allocate far more than they touch.
  const bool needed = !gpu().take_if_fresh(devPtr, bytes) || value != 0;
  gpu().enqueue(stream, [=] { std::memset(devPtr, value, needed ? count : 0); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  for (const void* side : {static_cast<const void*>(dst), src}) {
    const bool known = gpu().kind_of(side, 1).has_value();
    if (known && !gpu().kind_of(side, static_cast<int64_t>(count))) {
      return refuse(cudaErrorInvalidValue, "a copy passes the end of its allocation");
    }
    if (!known && stream->capture) return refuse_in_capture();  // Pageable memory.
  }
  gpu().enqueue(stream, [=] { std::memcpy(dst, src, count); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind /*kind*/,
                              cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  for (const auto& [side, pitch] : {std::pair<const void*, size_t>{dst, dpitch}, {src, spitch}}) {
    if (width > pitch || pitch > std::numeric_limits<int32_t>::max())
      return refuse(cudaErrorInvalidPitchValue, "a pitch is out of range");
    if (!gpu().kind_of(side, static_cast<int64_t>((height - 1) * pitch + width)))
      return refuse(cudaErrorInvalidValue, "a copy is not within an allocation");
  }
  gpu().enqueue(stream, [=] {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<char*>(dst) + row * dpitch,
                  static_cast<const char*>(src) + row * spitch, width);
    }
  });
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned /*flags*/,
                                         int /*priority*/) {
  BEGIN_CALL();
  *pStream = new CUstream_st{.device = Gpu::current_device};
  (*pStream)->self.reset(*pStream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(gpu().lock);
  SHOAL_CHECK(!stream->capture, "a stream ends while it captures");
  const std::shared_ptr<CUstream_st> last = std::move(stream->self);
  return cudaSuccess;
}

// It comes before each release of memory, where it must not fail.
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::scoped_lock lock(gpu().lock);
  if (own_capture) return refuse_in_capture();
  gpu().run_until(stream, stream->end());
  return status_of(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  BEGIN_CALL();
  *event = new CUevent_st{.device = Gpu::current_device};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  *event = {event->device, stream, stream->end(), stream->capture};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  BEGIN_CALL_ON(event);
  if (own_capture) return refuse_in_capture();
  if (event->capture) return refuse(cudaErrorCapturedEvent, "the event is part of a graph");
  if (event->stream == nullptr) return cudaSuccess;
  if (!std::exchange(event->queried, true) || machine().has("broken-link"))
    return cudaErrorNotReady;
  gpu().run_until(event->stream, event->position);
  return status_of(event->stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  BEGIN_CALL_ON(stream);
  stream->ends_in_kernel = false;
  if (event->capture != own_capture || (stream->capture && !event->capture)) {
    if (own_capture) own_capture->broken = true;
    return refuse(cudaErrorStreamCaptureIsolation, "a wait crosses the edge of a capture");
  }
  if (const auto& capture = event->capture) {
    stream->capture = capture;
    capture->members.insert(stream);
    if (stream == capture->origin) capture->unjoined.erase(event->stream);
  } else if (event->stream != nullptr) {
    gpu().enqueue(stream, [other = event->stream->self, position = event->position] {
      gpu().run_until(other.get(), position);
      if (other->fault) throw failure(*other->fault);
    });
  }
  return cudaSuccess;
}

// Kernels

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attr*/, const void* func) {
  BEGIN_CALL();
  load(func);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute /*attr*/, int value) {
  BEGIN_CALL();
  if (value > kMaxSharedBytes) return refuse(cudaErrorInvalidValue, "an SM has less memory");
  load(func) = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  BEGIN_CALL_ON(config->stream);
  if (const cudaError_t status = check_launch(*config, func); status != cudaSuccess) return status;
  machine().kernels.insert(func);
  ++machine().launches;
  machine().last_blocks = int64_t{config->gridDim.x} * config->gridDim.y * config->gridDim.z;
  if (Work library = deep::stand_in_for(func, *config, cluster_of(*config), args)) {
    gpu().enqueue(config->stream, std::move(library));
    config->stream->ends_in_kernel = true;
    return cudaSuccess;
  }
  const auto& entry = *static_cast<const EntryPoint*>(func);
  // Aligned as its most demanding member may be.
  std::vector<TensorMap> argument(ceil_div(entry.argument_bytes, int64_t{sizeof(TensorMap)}));
  std::memcpy(argument.data(), args[0], entry.argument_bytes);
  gpu().enqueue(config->stream, [config = *config, cluster = cluster_of(*config), &entry,
                                 argument = std::move(argument)] {
    if (machine().computes) run_grid(config, cluster, entry, argument.data());
  });
  config->stream->ends_in_kernel = true;
  return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  BEGIN_CALL_ON(stream);
  if (stream->capture) return refuse(cudaErrorIllegalState, "the stream already captures");
  stream->ends_in_kernel = false;
  own_capture = stream->capture = std::make_shared<Capture>(stream);
  own_capture->members.insert(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const std::scoped_lock ending(gpu().lock);
  if (!own_capture || own_capture->origin != stream) {
    return refuse(cudaErrorStreamCaptureWrongThread, "this thread did not begin the capture");
  }
  const std::shared_ptr<Capture> capture = std::exchange(own_capture, nullptr);
  for (cudaStream_t member : capture->members) member->capture = nullptr;
  stream->ends_in_kernel = false;
  BEGIN_CALL();
  if (capture->broken) return refuse(cudaErrorStreamCaptureInvalidated, "an earlier call ended it");
  if (!capture->unjoined.empty()) {
    return refuse(cudaErrorStreamCaptureUnjoined, "a stream that was forked is not joined");
  }
  *pGraph = new CUgraph_st{std::move(capture->nodes)};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  BEGIN_CALL();
  const int64_t bytes = std::ssize(graph->nodes) * kGraphNodeBytes;
  if (bytes > gpu().free_bytes()) {
    return refuse(cudaErrorMemoryAllocation, "out of memory");
  }
  gpu().used_bytes += bytes;
  machine().graph_bytes += bytes;
  *pGraphExec = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes), bytes};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  const std::scoped_lock lock(gpu().lock);
  gpu().used_bytes -= graphExec->bytes;
  delete graphExec;
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*graphExec*/, cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  return stream->capture ? refuse_in_capture() : cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  BEGIN_CALL_ON(stream);
  if (stream->capture) return refuse_in_capture();
  gpu().enqueue(stream, [nodes = graphExec->nodes] {
    for (const Work& node : *nodes) node();
  });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
