#pragma once

#include <span>
#include <string>
#include <vector>

namespace shoal {

// Some checkpoints start a name with `other` where the family's starts with `part`.
struct NameAlias {
  std::string part;
  std::string other;
  bool anywhere = false;  // The part may be anywhere, also in the spellings of earlier aliases.

  bool operator==(const NameAlias&) const = default;
};

// A tensor's or a module's name, and then its other spellings.
inline std::vector<std::string> spellings_of(const std::string& name,
                                             std::span<const NameAlias> aliases) {
  std::vector<std::string> names{name};
  for (const auto& [part, other, anywhere] : aliases) {
    for (size_t i = 0, count = anywhere ? names.size() : 1; i < count; ++i) {
      const size_t at = names[i].find(part);
      if (anywhere ? at == std::string::npos : at != 0) continue;
      names.push_back(std::string(names[i]).replace(at, part.size(), other));
    }
  }
  return names;
}

}  // namespace shoal
