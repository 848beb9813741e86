#include "compute/cuda/driver/arena.h"

#include <cuda.h>

#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "compute/cuda/driver/driver.h"

#define DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_function(#name))

namespace shoal::cuda {
namespace {

void check_driver(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  throw failure(fmt::format("CUDA error {} from {}", static_cast<int>(status), call),
                "start without --enable-memory-saver, and report this message");
}

// It has addresses for all of the GPU's memory, and maps them from the start as it grows. So it
// takes less than one granule, 2 MiB, more than it gives out.
class MappedArena final : public Arena {
 public:
  explicit MappedArena(Stream& stream) : stream_(stream) {
    select_gpu(stream.ordinal);
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location = {CU_MEM_LOCATION_TYPE_DEVICE, stream.ordinal};
    size_t granule = 0;
    check_driver(DRIVER_FUNCTION(cuMemGetAllocationGranularity)(&granule, &kind_,
                                                                CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "cuMemGetAllocationGranularity");
    granule_ = static_cast<int64_t>(granule);
    reserved_ = round_up(current_memory().total_bytes, granule_);
    check_driver(DRIVER_FUNCTION(cuMemAddressReserve)(&start_, reserved_, 0, 0, 0),
                 "cuMemAddressReserve");
  }

  // Queued work may still use the memory. A fault in it is the next fence's to report.
  ~MappedArena() override {
    cudaSetDevice(stream_.ordinal);
    cudaStreamSynchronize(stream_.handle);
    while (!pieces_.empty()) unmap_last();
    free_addresses_(start_, reserved_);
  }

  std::byte* allocate(int64_t bytes) override {
    const int64_t end = used_ + round_up(bytes, kAllocationAlignment);
    map_up_to(end);
    return at(std::exchange(used_, end));
  }

  void release() override {
    select_gpu(stream_.ordinal);
    check_cuda(cudaStreamSynchronize(stream_.for_other_work()), "waiting for the GPU");
    while (!pieces_.empty()) check_driver(unmap_last(), "cuMemUnmap");
  }

  void restore() override { map_up_to(used_); }

 private:
  std::byte* at(int64_t offset) const {
    return reinterpret_cast<std::byte*>(start_ + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  void map_up_to(int64_t end) {
    const int64_t bytes = round_up(end, granule_) - mapped_;
    if (bytes <= 0) return;
    select_gpu(stream_.ordinal);
    CUmemGenericAllocationHandle memory = 0;
    const CUresult made =
        end > reserved_ ? CUDA_ERROR_OUT_OF_MEMORY : create_(&memory, bytes, &kind_, 0);
    if (made == CUDA_ERROR_OUT_OF_MEMORY) {
      throw failure(
          fmt::format("cannot allocate {} on GPU {}, which has {} free", format_bytes(bytes),
                      stream_.ordinal, format_bytes(current_memory().free_bytes)),
          "free the memory that other programs hold on this GPU");
    }
    check_driver(made, "cuMemCreate");
    const CUresult mapped = map_(start_ + mapped_, bytes, 0, memory, 0);
    drop_handle_(memory);  // The memory lasts until it is unmapped.
    check_driver(mapped, "cuMemMap");
    const int64_t first = std::exchange(mapped_, mapped_ + pieces_.emplace_back(bytes));
    const CUmemAccessDesc access{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check_driver(set_access_(start_ + first, bytes, &access, 1), "cuMemSetAccess");
    check_cuda(cudaMemsetAsync(at(first), 0, bytes, stream_.for_other_work()), "clearing memory");
  }

  CUresult unmap_last() {
    const int64_t bytes = pieces_.back();
    pieces_.pop_back();
    mapped_ -= bytes;
    return unmap_(start_ + mapped_, bytes);
  }

  decltype(&cuMemCreate) create_ = DRIVER_FUNCTION(cuMemCreate);
  decltype(&cuMemRelease) drop_handle_ = DRIVER_FUNCTION(cuMemRelease);
  decltype(&cuMemMap) map_ = DRIVER_FUNCTION(cuMemMap);
  decltype(&cuMemUnmap) unmap_ = DRIVER_FUNCTION(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access_ = DRIVER_FUNCTION(cuMemSetAccess);
  decltype(&cuMemAddressFree) free_addresses_ = DRIVER_FUNCTION(cuMemAddressFree);
  Stream& stream_;
  CUmemAllocationProp kind_{};
  CUdeviceptr start_ = 0;
  int64_t granule_ = 0;
  int64_t reserved_ = 0;
  int64_t mapped_ = 0;
  int64_t used_ = 0;
  std::vector<int64_t> pieces_;  // The bytes of each mapping, in order.
};

}  // namespace

std::unique_ptr<Arena> open_arena(Stream& stream) { return std::make_unique<MappedArena>(stream); }

}  // namespace shoal::cuda
