// Stand-ins for the driver's own functions, and for a profiler that is attached to it.

#include <cuda.h>
#include <nvtx3/nvToolsExt.h>

#include <cstring>

#include "base/error.h"
#include "compute/cuda/driver/libraries.h"
#include "compute/cuda/emulator/deep_gemm.h"
#include "compute/cuda/emulator/functions.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/tensor_map.h"

namespace shoal::cuda {
namespace {

// The reference also shows each stride covering the axes before it. That is not asked here, as the
// gated GEMM's maps overlap; only a GPU can say whether the driver minds.
CUresult encode_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                    const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                    const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                    CUtensorMapFloatOOBfill /*fill*/) {
  if (machine().fails("cuTensorMapEncodeTiled")) return CUDA_ERROR_UNKNOWN;
  if (rank < BoxedArray::kRank) {
    return deep::encode_for_stand_ins(map, type, rank, data, sizes, strides, box, swizzle);
  }
  bool allowed = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 && rank == BoxedArray::kRank &&
                 swizzle == CU_TENSOR_MAP_SWIZZLE_128B && box[0] == 128 && sizes[0] % 16 == 0 &&
                 reinterpret_cast<intptr_t>(map) % 64 == 0 &&
                 reinterpret_cast<intptr_t>(data) % 16 == 0;
  BoxedArray array{static_cast<const std::byte*>(data), static_cast<int64_t>(sizes[0])};
  for (size_t axis = 1; allowed && axis < rank; ++axis) {
    allowed = sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32 && box[axis] >= 1 &&
              box[axis] <= 256 && strides[axis - 1] % 16 == 0 &&
              strides[axis - 1] < uint64_t{1} << 40;
    array.outer[axis - 1] = {static_cast<int64_t>(sizes[axis]),
                             static_cast<int64_t>(strides[axis - 1]),
                             static_cast<int32_t>(box[axis])};
  }
  if (machine().has("wrong-stride") && array.outer[0].size > 1) array.outer[0].stride_bytes -= 16;
  static_assert(sizeof(array) <= sizeof(*map));
  std::memcpy(map, &array, sizeof(array));
  return allowed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult log_profiler(const char* event) {
  if (machine().fails("cuProfilerStart")) return CUDA_ERROR_UNKNOWN;
  fmt::print(stderr, "profiler: {}\n", event);
  return CUDA_SUCCESS;
}

int log_range(const char* name) {
  fmt::print(stderr, "profiler: range {}\n", name);
  return 0;
}

int attach_to_nvtx(NvtxGetExportTableFunc_t tables) {
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(tables(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count);
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(log_range);
  return 1;
}

}  // namespace

void* driver_stand_in(std::string_view name) {
  InitializeInjectionNvtx2_fnptr = attach_to_nvtx;
  static const FunctionTable kTable{
      STAND_IN(cuTensorMapEncodeTiled, encode_map),
      STAND_IN(cuDeviceGetAttribute,
               [](int* value, CUdevice_attribute, CUdevice) {
                 *value = machine().has("no-dma-buf") ? 0 : 1;
                 return CUDA_SUCCESS;
               }),
      {"cuProfilerStart", reinterpret_cast<void*>(+[] { return log_profiler("start"); })},
      {"cuProfilerStop", reinterpret_cast<void*>(+[] { return log_profiler("stop"); })}};
  void* function = find_function(kTable, name);
  return function != nullptr ? function : virtual_memory_stand_in(name);
}

void* library_function(Library library, const char* name) {
  void* function = library == Library::kNccl ? nccl_stand_in(name) : nvml_stand_in(name);
  SHOAL_CHECK(function != nullptr, "{} has no stand-in", name);
  return function;
}

}  // namespace shoal::cuda
