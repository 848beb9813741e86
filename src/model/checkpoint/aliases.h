#pragma once

#include <span>
#include <string>
#include <vector>

namespace shoal {

// Some checkpoints start a name with `other` where the family's starts with `prefix`.
struct NameAlias {
  std::string prefix;
  std::string other;

  bool operator==(const NameAlias&) const = default;
};

// A tensor's or a module's name, and then its other spellings.
inline std::vector<std::string> spellings_of(const std::string& name,
                                             std::span<const NameAlias> aliases) {
  std::vector<std::string> names{name};
  for (const auto& [prefix, other] : aliases) {
    if (name.starts_with(prefix)) names.push_back(other + name.substr(prefix.size()));
  }
  return names;
}

}  // namespace shoal
