#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "net/http/message.h"

namespace shoal::http {

// Bearer tokens. An empty one asks for nothing.
struct Keys {
  std::string user;
  std::string admin;  // Without it, admin routes take the user's key.
  bool allow_weight_updates = false;

  // The error for a 401, unless the Authorization header will do. The time taken does not depend on
  // how much of a key it has right.
  std::optional<Error> refusal(Access access, std::string_view authorization) const;
  // The error for a 403 from the admin routes that change the model. The user's key alone never
  // opens them.
  std::optional<Error> weight_refusal() const;
};

}  // namespace shoal::http
