#include "cuda/emulator/emulated_gpu.h"

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cuda/emulator/simt.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kPageBytes = 4 * kKiB;
constexpr int64_t kEverything = std::numeric_limits<int64_t>::max();

using Work = std::function<void()>;

class EmulatedRuntime final : public Runtime {
 public:
  explicit EmulatedRuntime(int multiprocessors) : multiprocessors_(multiprocessors) {}

  std::string description() const override {
    return fmt::format("cuda, emulated, {} SMs", multiprocessors_);
  }
  int multiprocessors() const override { return multiprocessors_; }

  Buffer allocate(int64_t bytes) override { return map_memory(bytes, true); }
  Buffer allocate_pinned(int64_t bytes) override { return map_memory(bytes, false); }

  void copy(void* to, const void* from, int64_t bytes) override {
    enqueue([=] { std::memcpy(to, from, bytes); });
  }

  // Refuses what cuTensorMapEncodeTiled does.
  TensorMap map(const BoxedArray& array) const override {
    bool allowed = (reinterpret_cast<intptr_t>(array.data) | array.row_bytes) % 16 == 0;
    for (const auto& [size, stride_bytes, box] : array.outer) {
      allowed &= size >= 1 && size <= int64_t{1} << 32 && box >= 1 && box <= 256 &&
                 stride_bytes % 16 == 0 && stride_bytes >= 0 && stride_bytes < int64_t{1} << 40;
    }
    if (!allowed)
      throw failure("a tensor map has an address, size, stride or box that is not allowed");
    TensorMap map{};
    static_assert(sizeof(array) <= sizeof(map));
    std::memcpy(map.opaque, &array, sizeof(array));
    return map;
  }

  void launch(const Launch& launch) override {
    const auto [x, y, z] = launch.grid;
    if (std::min({x, y, z}) < 1 || x > std::numeric_limits<int32_t>::max() || y > 65535 ||
        z > 65535) {
      throw failure(fmt::format("a grid of {} x {} x {} blocks is not allowed", x, y, z));
    }
    // Aligned as its most demanding member may be.
    std::vector<TensorMap> argument(
        ceil_div(std::ssize(launch.argument), int64_t{sizeof(TensorMap)}));
    std::memcpy(argument.data(), launch.argument.data(), launch.argument.size());
    enqueue([this, launch, argument = std::move(argument)] { run_grid(launch, argument.data()); });
  }

  std::unique_ptr<Fence> make_fence() override { return std::make_unique<QueueFence>(*this); }

  Work capture(const Work& calls) override {
    captured_.emplace();
    try {
      calls();
    } catch (...) {
      captured_.reset();
      throw;
    }
    return [this, graph = *std::exchange(captured_, std::nullopt)] {
      for (const Work& work : graph) enqueue(work);
    };
  }

  std::unique_ptr<Fabric> connect(Queue& /*queue*/, Bootstrap& /*bootstrap*/,
                                  int64_t /*group_ranks*/) override {
    throw failure("the emulator has one GPU, and no NCCL");
  }

 private:
  class QueueFence final : public Fence {
   public:
    explicit QueueFence(EmulatedRuntime& runtime) : runtime_(runtime) {}

    void record() override {
      const std::scoped_lock lock(mutex_);
      position_ = runtime_.finished_ + std::ssize(runtime_.queue_);
    }

    void wait() override {
      const std::scoped_lock lock(mutex_);
      runtime_.run_until(position_);
      if (runtime_.fault_) throw Error(*runtime_.fault_);
    }

   private:
    EmulatedRuntime& runtime_;
    int64_t position_ = 0;
  };

  Buffer map_memory(int64_t bytes, bool on_device) {
    if (captured_) throw failure("memory was allocated during a capture");
    const int64_t usable = round_up(bytes, kPageBytes);
    auto* start = static_cast<std::byte*>(mmap(nullptr, usable + kPageBytes, PROT_NONE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (start == MAP_FAILED) throw failure(fmt::format("cannot map {} bytes", bytes));
    const std::scoped_lock lock(mutex_);
    if (on_device) {
      device_memory_[start] = usable;
    } else {
      mprotect(start, usable, PROT_READ | PROT_WRITE);
    }
    return {start + usable - round_up(bytes, kAllocationAlignment), [=, this](std::byte*) {
              const std::scoped_lock freeing(mutex_);
              run_until(kEverything);
              device_memory_.erase(start);
              munmap(start, usable + kPageBytes);
            }};
  }

  void enqueue(Work work) {
    if (captured_) return captured_->push_back(std::move(work));
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
  }

  // As on a GPU, nothing runs after a fault, and every later wait reports it.
  void run_until(int64_t position) {
    if (finished_ >= position || queue_.empty()) return;
    protect_device_memory(PROT_READ | PROT_WRITE);
    for (; finished_ < position && !queue_.empty(); ++finished_, queue_.pop_front()) {
      try {
        if (!fault_) queue_.front()();
      } catch (const Error& error) {
        fault_ = error;
      }
    }
    protect_device_memory(PROT_NONE);
  }

  static void protect_device_memory(int access) {
    for (const auto& [start, bytes] : device_memory_) mprotect(start, bytes, access);
  }

  void run_grid(const Launch& launch, const void* argument) {
    const EntryPoint entry = *static_cast<const EntryPoint*>(launch.entry);
    const std::function<void(void*)> body = [&](void* shared) { entry(argument, shared); };
    for (int64_t z = 0; z < launch.grid.z; ++z) {
      for (int64_t y = 0; y < launch.grid.y; ++y) {
        for (int64_t x = 0; x < launch.grid.x; ++x) {
          block_.run({x, y, z}, launch.threads, launch.shared_bytes, body);
        }
      }
    }
  }

  int multiprocessors_;
  std::optional<std::vector<Work>> captured_;

  // Runtimes are streams on one GPU, and share its memory. The mutex guards all that follows it,
  // since a fence may be waited on from a second thread.
  static inline std::mutex mutex_;
  static inline std::map<std::byte*, int64_t> device_memory_;
  std::deque<Work> queue_;
  int64_t finished_ = 0;
  std::optional<Error> fault_;
  ThreadBlock block_;
};

}  // namespace

std::unique_ptr<Runtime> make_emulated_runtime(int multiprocessors) {
  return std::make_unique<EmulatedRuntime>(multiprocessors);
}

}  // namespace shoal::cuda
