#pragma once

#include <coroutine>
#include <utility>

namespace shoal {

// A coroutine that pauses wherever it would next wait for other ranks.
class LayerCoroutine {
 public:
  using Pause = std::suspend_always;

  struct promise_type {  // NOLINT(readability-identifier-naming): the language's name.
    LayerCoroutine get_return_object() { return LayerCoroutine(Handle::from_promise(*this)); }
    Pause initial_suspend() { return {}; }
    Pause final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };

  LayerCoroutine(LayerCoroutine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~LayerCoroutine() {
    if (handle_) handle_.destroy();
  }

  // Runs to the next pause. False if it has ended instead.
  bool advance() {
    handle_.resume();
    return !handle_.done();
  }

  void finish() {
    while (advance()) {
    }
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit LayerCoroutine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace shoal
