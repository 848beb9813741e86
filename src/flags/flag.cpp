#include "flags/flag.h"

#include "base/split.h"

namespace shoal {

Flag& Flag::by_default(std::string_view text) {
  default_text = text;
  return *this;
}

Flag& Flag::shared(Sharing with) {
  sharing = with;
  return *this;
}

Flag& Flag::secret() {
  is_secret = true;
  return shared(Sharing::kNone).not_repeated();
}

Flag& Flag::never_blank() {
  may_be_blank = false;
  return *this;
}

Flag& Flag::bare() {
  may_be_bare = true;
  return *this;
}

Flag& Flag::not_repeated() {
  is_repeated = false;
  return *this;
}

Flag& Flag::unlisted() {
  is_listed = false;
  return *this;
}

Flag& Flag::refusing(std::string_view spaced_values, std::string_view reason) {
  for (const std::string_view value : split(spaced_values, ' ')) {
    refused_values.push_back({value, reason});
  }
  return *this;
}

Flag& Flag::checked(std::function<void(const std::string& source)> function) {
  check = std::move(function);
  return *this;
}

}  // namespace shoal
