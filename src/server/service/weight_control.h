#pragma once

#include <functional>
#include <optional>
#include <string>

namespace shoal::api {

struct WeightUpdate {
  std::string path;
  std::optional<std::string> load_format;
  std::optional<std::string> version;  // Without one, the label stays.
  bool aborts_requests = false;
  bool keeps_pause = false;
};

// What becomes of the requests that have begun.
enum class PauseMode { kAbort, kRetract, kInPlace };

struct MemoryTags {
  bool weights = false;
  bool caches = false;
};

// Changes what a server serves, one change at a time. See docs/training.md.
class WeightControl {
 public:
  virtual ~WeightControl() = default;

  // These two are thread-safe. Posting throws an Error if too much work waits.
  virtual void post(std::function<void()> work) = 0;
  virtual std::string model_path() const = 0;

  // Only posted work calls these. They block, and throw an Error that says what is served now.
  virtual int64_t update(const WeightUpdate& update) = 0;  // Gives the requests that waited for it.
  virtual void pause(PauseMode mode) = 0;
  virtual void go_on() = 0;
  virtual void release(MemoryTags tags) = 0;
  virtual void resume(MemoryTags tags) = 0;
  virtual void load_adapter(const std::string& name, const std::string& path) = 0;
  virtual void unload_adapter(const std::string& name) = 0;
};

}  // namespace shoal::api
