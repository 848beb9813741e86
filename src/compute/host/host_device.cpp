#include "compute/host/host_device.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"

namespace shoal {
namespace {

class PassedFence final : public Fence {
  void record() override {}
  void wait() override {}
};

}  // namespace

Buffer HostDevice::allocate(int64_t bytes) {
  allocated_bytes_ += round_up(bytes, kAllocationAlignment);
  Buffer memory = allocate_staging(bytes);
  // Only advice: where the kernel has no huge pages, small ones serve.
  madvise(memory.get(), bytes, MADV_HUGEPAGE);
  if (region_ == Region::kLasting || memory == nullptr) return memory;
  auto& listed = releasable_[region_];
  listed[memory.get()] = bytes;
  const auto unlist = [&listed, unmap = memory.get_deleter()](std::byte* start) {
    listed.erase(start);
    unmap(start);
  };
  return {memory.release(), unlist};
}

void HostDevice::release(Region region) {
  for (const auto& [start, bytes] : releasable_[region]) {
    if (madvise(start, bytes, MADV_DONTNEED) == 0) continue;
    throw failure(
        fmt::format("cannot release {} of memory: {}", format_bytes(bytes), system_message(errno)));
  }
}

Buffer HostDevice::allocate_staging(int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw failure(
        fmt::format("cannot map {} of memory: {}", format_bytes(bytes), system_message(errno)),
        "raise `ulimit -v`, or lower --max-total-tokens");
  }
  return {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
}

void HostDevice::upload(void* device, const void* host, int64_t bytes) {
  if (bytes > 0) std::memcpy(device, host, bytes);
}

void HostDevice::download(void* host, const void* device, int64_t bytes) {
  if (bytes > 0) std::memcpy(host, device, bytes);
}

std::unique_ptr<Fence> HostDevice::make_fence() { return std::make_unique<PassedFence>(); }

}  // namespace shoal
