#include "cluster/control/messages.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cluster/control/wire.h"

namespace shoal::cluster {

std::string differences(const SharedSettings& here, const SharedSettings& there,
                        std::string_view there_name) {
  const auto value = [](const SharedSettings& settings, const std::string& name) {
    return settings.contains(name) ? settings.at(name) : "not set";
  };
  SharedSettings all = here;
  all.insert(there.begin(), there.end());
  std::vector<std::string> found;
  for (const auto& [name, any] : all) {
    if (value(here, name) == value(there, name)) continue;
    found.push_back(fmt::format("{:.100} is {:.200} here and {:.200} on {}", name,
                                value(here, name), value(there, name), there_name));
  }
  // One flag can change many of a model's fields, so it comes first, and they are cut short.
  constexpr int64_t kMostFields = 4;
  const auto fields = std::ranges::stable_partition(
      found, [](const std::string& line) { return !line.starts_with("model."); });
  if (const int64_t more = std::ssize(fields) - kMostFields; more > 0) {
    found.resize(found.size() - more);
    found.push_back(fmt::format("and {} more of the model's settings differ", more));
  }
  return fmt::format("{}", fmt::join(found, "; "));
}

std::string encode_message(const Message& message) { return wire::encode(message); }

Message decode_message(std::string_view bytes) { return wire::decode<Message>(bytes); }

}  // namespace shoal::cluster
