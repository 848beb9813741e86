#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "compute/ops/exchange_ops.h"
#include "compute/ops/ops.h"
#include "compute/ops/sizing.h"
#include "compute/ops/weights.h"

namespace shoal {

// Owns memory that a Device gave out. It must not outlive the Device.
using Buffer = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

// A point in a device's queue of work.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void record() = 0;
  // Blocks until the work before the last record() is done, and throws if it faulted.
  // The one call that may come from a second thread while the Device is in use.
  virtual void wait() = 0;
};

// `count` runs of `bytes`. On each side, a run starts one stride after the last.
struct StridedCopy {
  std::byte* to = nullptr;
  int64_t to_stride = 0;
  const std::byte* from = nullptr;
  int64_t from_stride = 0;
  int64_t bytes = 0;
  int64_t count = 0;
};

// What memory is for. A device can do without all but the first for a while.
enum class Region { kLasting, kWeights, kCache };

// Memory, weights and one ordered queue of work. Only the loader and the runner see it.
// It is used from one thread at a time, though not always the same one.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string description() const = 0;  // For the log: "cpu, AVX2, 2 threads".
  virtual const Sizing& sizing() const = 0;
  // If so, its memory is the host's, and work is done when its call returns.
  virtual bool is_host() const { return false; }
  virtual Ops& ops() = 0;
  virtual ExchangeOps& exchange_ops() = 0;

  // Zeroed device memory. On a CPU it is committed on first use.
  virtual Buffer allocate(int64_t bytes) = 0;
  // Host memory for upload() and download(). It is not counted in allocated_bytes().
  virtual Buffer allocate_staging(int64_t bytes) = 0;
  // Lets ops read these pages of host memory, which must outlast the result, at its address.
  virtual Buffer map_host(std::byte* memory, int64_t /*bytes*/) {
    return {memory, [](std::byte*) {}};
  }
  // Allocates the ops' own scratch. Called once, before the first op.
  virtual void reserve(const Workload& workload) = 0;
  // Everything so far from allocate(), reserve() and pack(); freeing does not lower it.
  virtual int64_t allocated_bytes() const = 0;
  // Where those three put memory from now on. Only the first region's is sure to be reused if
  // freed.
  virtual void allocate_in(Region region) = 0;
  // Gives a region's memory back to the system, once the queue is empty. Nothing may touch it until
  // it is restored: zeroed, and at the same addresses, so that graphs stay valid.
  virtual void release(Region region) = 0;
  virtual void restore(Region region) = 0;

  virtual std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) = 0;
  virtual std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) = 0;
  virtual std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read) = 0;
  // Packs other values over what pack() gave, and allocates nothing. The queue must be empty.
  virtual void repack(Matrix& packed, const MatrixReader& read) = 0;
  virtual void repack(Ffns& packed, const FfnReader& read) = 0;
  virtual void repack(MlaUp& packed, const MatrixReader& read) = 0;

  // Queued like ops: the host's side must stay untouched until a later fence has passed.
  // Any host memory will do, but only staging memory is copied without blocking. In place of
  // the host's, upload() also takes the memory of another Device on the same hardware.
  virtual void upload(void* device, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* device, int64_t bytes) = 0;
  // Makes the copies in order, after all that is queued and beside what is queued next. Each side
  // is device or staging memory. Work that is queued after a call of the result comes after them.
  virtual std::function<void()> copy_aside(std::span<const StridedCopy> copies) {
    for (const auto& [to, to_stride, from, from_stride, bytes, count] : copies) {
      for (int64_t run = 0; run < count; ++run)
        upload(to + run * to_stride, from + run * from_stride, bytes);
    }
    return [] {};
  }
  virtual std::unique_ptr<Fence> make_fence() = 0;

  // Returns a function that queues the ops that `calls` makes, with the same arguments each time.
  // `calls` has already run once uncaptured, and may or may not be kept and called again.
  virtual std::function<void()> capture(std::function<void()> calls) = 0;
};

// Blocks until all that is queued is done.
inline void wait_for(Device& device) {
  const std::unique_ptr<Fence> done = device.make_fence();
  done->record();
  done->wait();
}

}  // namespace shoal
