#pragma once

#include <map>
#include <mutex>

#include "runtime/engine/engine_request.h"

namespace shoal::api {

struct ServedAdapter : AdapterLease {
  std::string name;
  std::string path;
  std::string identity;  // Of its weights.
};

// The LoRA adapters that requests can name. One that is removed keeps its slot until its requests
// have ended. Thread-safe.
class AdapterList {
 public:
  using Pointer = std::shared_ptr<ServedAdapter>;

  explicit AdapterList(int64_t slots) : slots_(slots) {}

  int64_t slots() const { return std::ssize(slots_); }
  Pointer find(const std::string& name) const;  // Or null.
  std::vector<Pointer> named() const;
  std::vector<Pointer> in_slots() const;  // With those that have been removed.
  std::optional<int64_t> free_slot() const;

  void add(const Pointer& adapter);
  void remove(const Pointer& adapter);

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Pointer> by_name_;
  std::vector<std::weak_ptr<ServedAdapter>> slots_;
};

}  // namespace shoal::api
