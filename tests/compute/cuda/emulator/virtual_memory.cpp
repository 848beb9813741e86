// Stand-ins for the driver's virtual memory management. They refuse what its reference forbids.

#include <cuda.h>
#include <sys/mman.h>

#include "base/error.h"
#include "compute/cuda/emulator/functions.h"
#include "compute/cuda/emulator/gpu.h"
#include "compute/cuda/emulator/machine.h"

namespace shoal::cuda {
namespace {

constexpr size_t kGranuleBytes = 2 * kMiB;

// Physical memory lasts while its handle or its mapping does.
struct PhysicalMemory {
  explicit PhysicalMemory(size_t size) : bytes(static_cast<int64_t>(size)) {
    Gpu::instance().used_bytes += bytes;
  }
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory() { Gpu::instance().used_bytes -= bytes; }

  int64_t bytes;
};

struct AddressSpace {
  std::map<CUdeviceptr, size_t> reserved;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<PhysicalMemory>> handles;
  std::map<CUdeviceptr, std::shared_ptr<PhysicalMemory>> mapped;
  CUmemGenericAllocationHandle last_handle = 0;
};

AddressSpace& address_space() {
  static AddressSpace& one = *new AddressSpace;  // Devices may outlive other statics.
  return one;
}

std::byte* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

CUresult valid_if(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

bool is_this_gpu(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == Gpu::current_device;
}

bool is_whole_mapping(CUdeviceptr start, size_t size) {
  const auto found = address_space().mapped.find(start);
  return found != address_space().mapped.end() && std::cmp_equal(found->second->bytes, size);
}

CUresult reserve_addresses(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr wanted,
                           unsigned long long flags) {
  const std::scoped_lock lock(Gpu::instance().lock);
  if (size % kGranuleBytes != 0 || alignment != 0 || wanted != 0 || flags != 0)
    return CUDA_ERROR_INVALID_VALUE;
  void* memory = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  address_space().reserved[*start = reinterpret_cast<CUdeviceptr>(memory)] = size;
  return CUDA_SUCCESS;
}

CUresult free_addresses(CUdeviceptr start, size_t size) {
  const std::scoped_lock lock(Gpu::instance().lock);
  AddressSpace& space = address_space();
  const auto reservation = space.reserved.extract(start);
  const bool is_unmapped =
      space.mapped.lower_bound(start) == space.mapped.lower_bound(start + size);
  SHOAL_CHECK(reservation && reservation.mapped() == size && is_unmapped);
  munmap(pointer_to(start), size);
  return CUDA_SUCCESS;
}

CUresult create_memory(CUmemGenericAllocationHandle* handle, size_t size,
                       const CUmemAllocationProp* kind, unsigned long long flags) {
  const std::scoped_lock lock(Gpu::instance().lock);
  if (size == 0 || size % kGranuleBytes != 0 || flags != 0 ||
      kind->type != CU_MEM_ALLOCATION_TYPE_PINNED || !is_this_gpu(kind->location)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (std::cmp_greater(size, Gpu::instance().free_bytes())) return CUDA_ERROR_OUT_OF_MEMORY;
  AddressSpace& space = address_space();
  space.handles[*handle = ++space.last_handle] = std::make_shared<PhysicalMemory>(size);
  return CUDA_SUCCESS;
}

CUresult map_memory(CUdeviceptr start, size_t size, size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const std::scoped_lock lock(Gpu::instance().lock);
  AddressSpace& space = address_space();
  const auto after = space.reserved.upper_bound(start);
  if (after == space.reserved.begin() || !space.handles.contains(handle))
    return CUDA_ERROR_INVALID_VALUE;
  const auto [first, reserved] = *std::prev(after);
  const std::shared_ptr<PhysicalMemory>& memory = space.handles.at(handle);
  return valid_if(offset == 0 && flags == 0 && std::cmp_equal(size, memory->bytes) &&
                  (start - first) % kGranuleBytes == 0 && start + size <= first + reserved &&
                  space.mapped.emplace(start, memory).second);
}

// Until this call, a mapping cannot be touched.
CUresult set_access(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count) {
  const std::scoped_lock lock(Gpu::instance().lock);
  if (!is_whole_mapping(start, size) || count != 1 || !is_this_gpu(access->location) ||
      access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Gpu::instance().map(pointer_to(start), static_cast<int64_t>(size));
  return CUDA_SUCCESS;
}

// It waits for no stream, so work that is still queued on the memory faults.
CUresult unmap_memory(CUdeviceptr start, size_t size) {
  const std::scoped_lock lock(Gpu::instance().lock);
  if (!is_whole_mapping(start, size)) return CUDA_ERROR_INVALID_VALUE;
  Gpu::instance().unmap(pointer_to(start), static_cast<int64_t>(size));
  address_space().mapped.erase(start);
  return CUDA_SUCCESS;
}

}  // namespace

void* virtual_memory_stand_in(std::string_view name) {
  static const FunctionTable kTable{
      STAND_IN(
          cuMemGetAllocationGranularity,
          [](size_t* bytes, const CUmemAllocationProp* kind, CUmemAllocationGranularity_flags) {
            *bytes = kGranuleBytes;
            return valid_if(is_this_gpu(kind->location));
          }),
      STAND_IN(cuMemAddressReserve, reserve_addresses),
      STAND_IN(cuMemAddressFree, free_addresses),
      STAND_IN(cuMemCreate, create_memory),
      STAND_IN(cuMemRelease,
               [](CUmemGenericAllocationHandle handle) {
                 const std::scoped_lock lock(Gpu::instance().lock);
                 return valid_if(address_space().handles.erase(handle) == 1);
               }),
      STAND_IN(cuMemMap, map_memory),
      STAND_IN(cuMemSetAccess, set_access),
      STAND_IN(cuMemUnmap, unmap_memory)};
  return find_function(kTable, name);
}

}  // namespace shoal::cuda
