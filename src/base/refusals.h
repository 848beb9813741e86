#pragma once

#include <vector>

#include "base/error.h"

namespace shoal {

// Faults that are reported together, so that one edit of a command can mend them all.
class Refusals {
 public:
  void add(const Error& error) { errors_.push_back(error); }
  void add(const Refusals& more) {
    errors_.insert(errors_.end(), more.errors_.begin(), more.errors_.end());
  }

  // Keeps the Error that `check` throws, and returns whether there was none.
  template <class Check>
  bool attempt(const Check& check) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      add(error);
      return false;
    }
  }

  bool empty() const { return errors_.empty(); }

  // Throws the first, with the others after its remedy.
  void throw_if_any() const {
    if (errors_.empty()) return;
    std::string rest = errors_[0].remedy();
    for (size_t i = 1; i < errors_.size(); ++i) {
      rest += fmt::format("{}also, {}", rest.empty() ? "" : "\n", errors_[i].what());
      if (!errors_[i].remedy().empty()) rest += "\n" + errors_[i].remedy();
    }
    throw Error(errors_[0].kind(), errors_[0].what(), rest);
  }

 private:
  std::vector<Error> errors_;
};

}  // namespace shoal
