#pragma once

#include <set>
#include <string>
#include <string_view>

namespace shoal::api {

// The parts of a request that agents send unasked, and that its reply does without. To refuse them
// would stop the agent, so a header and the log name them.
class LeftOut {
 public:
  void add(std::string_view name);  // It may be the client's text.
  std::string header() const;

 private:
  std::set<std::string> names_;
};

}  // namespace shoal::api
