#pragma once

#include <string>
#include <string_view>

namespace shoal::api {

// Who may call a route.
enum class Access { kAnyone, kUser, kAdmin };

// Bearer tokens. An empty one asks for nothing.
struct Keys {
  std::string user;
  std::string admin;  // Without it, admin routes take the user's key.

  // The time taken does not depend on how much of a key the Authorization header has right.
  bool allow(Access access, std::string_view authorization) const;
};

}  // namespace shoal::api
