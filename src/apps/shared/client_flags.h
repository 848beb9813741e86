#pragma once

// The flags of every tool that calls a server.

#include "flags/flag_table.h"
#include "net/http/client.h"

namespace shoal::client {

inline constexpr const char* kUsualHost = "127.0.0.1";
inline constexpr int64_t kUsualPort = 30000;

struct ClientOptions {
  std::optional<std::string> host;
  std::optional<int64_t> port;
  std::string api_key;
  std::chrono::duration<double> timeout{600};

  http::Client client_of(http::Url url) const { return {std::move(url), api_key, timeout}; }
};

// Adds to the section that is open. `url` is the field of the command's own --url, which --host and
// --port fill in. It is an optional string or a vector of strings.
template <class Urls>
void declare_client_flags(FlagTable& flags, ClientOptions& options, Urls& url);

}  // namespace shoal::client
