#include "compute/cuda/emulator/gpu.h"

#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "base/error.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/ops/sizing.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kPageBytes = 4 * kKiB;

// Large allocations take whole pages of 2 MiB, and small ones share them.
int64_t footprint(int64_t bytes) { return round_up(bytes, bytes > kMiB ? 2 * kMiB : 512); }

}  // namespace

Machine& machine() {
  static Machine one;
  return one;
}

void reset_machine() {
  std::destroy_at(&machine());
  std::construct_at(&machine());
}

Gpu& Gpu::instance() {
  static Gpu& one = *new Gpu;  // Buffers may outlive other statics.
  return one;
}

int64_t Gpu::free_bytes() const {
  return machine().memory_mib * kMiB - machine().nccl_bytes - used_bytes;
}

std::byte* Gpu::allocate(int64_t bytes, Kind kind, int file) {
  const bool on_device = kind == Kind::kDevice;
  if (on_device && footprint(bytes) > free_bytes()) return nullptr;
  const int64_t usable = round_up(bytes, kPageBytes);
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  auto* start =
      static_cast<std::byte*>(mmap(nullptr, usable + kPageBytes, PROT_NONE, flags, file, 0));
  if (start == MAP_FAILED) return nullptr;
  if (on_device) used_bytes += footprint(bytes);
  if (!on_device || !machine().computes || !machine().hides_memory)
    mprotect(start, usable, PROT_READ | PROT_WRITE);
  if (kind == Kind::kPinned) madvise(start, usable, MADV_HUGEPAGE);  // All of it gets zeroed.
  std::byte* memory = start + usable - round_up(bytes, kAllocationAlignment);
  mappings_.emplace(memory, Mapping{start, usable, bytes, kind});
  return memory;
}

bool Gpu::release(void* memory, Kind kind) {
  const auto found = mappings_.find(static_cast<std::byte*>(memory));
  if (found == mappings_.end() || found->second.kind != kind) return false;
  if (kind == Kind::kDevice) used_bytes -= footprint(found->second.bytes);
  munmap(found->second.start, found->second.usable + kPageBytes);
  mappings_.erase(found);
  return true;
}

void Gpu::map(std::byte* start, int64_t bytes) {
  mprotect(start, bytes, PROT_READ | PROT_WRITE);
  if (machine().computes) std::memset(start, 0xFF, bytes);
  if (machine().computes && machine().hides_memory) mprotect(start, bytes, PROT_NONE);
  mappings_.emplace(start,
                    Mapping{start, bytes, bytes, Kind::kDevice, /*fresh=*/!machine().computes});
}

void Gpu::unmap(std::byte* start, int64_t bytes) {
  mappings_.erase(start);
  madvise(start, bytes, MADV_DONTNEED);
  mprotect(start, bytes, PROT_NONE);
}

std::optional<Gpu::Kind> Gpu::kind_of(const void* memory, int64_t bytes) const {
  const auto* first = static_cast<const std::byte*>(memory);
  const auto after = mappings_.upper_bound(first);
  if (after == mappings_.begin()) return std::nullopt;
  const auto& [start, mapping] = *std::prev(after);
  const std::byte* end = start + mapping.bytes;
  for (auto next = after; next != mappings_.end() && next->first == end; ++next)
    end += next->second.bytes;
  return first + bytes <= end ? std::optional(mapping.kind) : std::nullopt;
}

bool Gpu::take_if_fresh(const void* memory, int64_t bytes) {
  const auto found = mappings_.find(static_cast<const std::byte*>(memory));
  return found != mappings_.end() && std::exchange(found->second.fresh, false) &&
         found->second.bytes == bytes;
}

void Gpu::enqueue(cudaStream_t stream, Work work) {
  stream->ends_in_kernel = false;
  if (!stream->capture) return stream->queue.push_back(std::move(work));
  stream->capture->nodes.push_back(std::move(work));
  if (stream != stream->capture->origin) stream->capture->unjoined.insert(stream);
}

void Gpu::run_until(cudaStream_t stream, int64_t position) {
  if (stream->finished >= position) return;
  if (depth_++ == 0) protect(PROT_READ | PROT_WRITE);
  for (; stream->finished < position; ++stream->finished, stream->queue.pop_front()) {
    try {
      if (!stream->fault) stream->queue.front()();
    } catch (const Error& error) {
      stream->fault = error.what();
    }
  }
  if (--depth_ == 0) protect(PROT_NONE);
}

void Gpu::protect(int access) const {
  // At real sizes this would take most of the time.
  if (!machine().computes || !machine().hides_memory) return;
  for (const auto& [memory, mapping] : mappings_) {
    if (mapping.kind == Kind::kDevice) mprotect(mapping.start, mapping.usable, access);
  }
}

}  // namespace shoal::cuda
