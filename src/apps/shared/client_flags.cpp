#include "apps/shared/client_flags.h"

#include <algorithm>

#include "base/error.h"

namespace shoal::client {
namespace {

std::string url_of_host_and_port(const ClientOptions& options) {
  std::string host = options.host.value_or(kUsualHost);
  while (host.ends_with('/')) host.pop_back();
  const bool has_scheme = host.find("://") != std::string::npos;
  if (!has_scheme && !host.starts_with('[') && std::ranges::count(host, ':') > 1) {
    host = fmt::format("[{}]", host);
  }
  const size_t name = has_scheme ? host.find("://") + 3 : 0;
  if (!host.ends_with(']') && host.find_first_of(":/", name) != std::string::npos) {
    throw invalid("--host holds a port or a path", "give the whole address with --url");
  }
  return fmt::format("{}:{}", host, options.port.value_or(kUsualPort));
}

}  // namespace

template <class Urls>
void declare_client_flags(FlagTable& flags, ClientOptions& options, Urls& url) {
  flags.text("host=HOST", options.host, "the server's name or address, in place of --url")
      .by_default(kUsualHost);
  flags.integer("port=PORT", options.port, 1, UINT16_MAX, "the server's port, in place of --url")
      .by_default("30000");
  flags.text("api-key|OPENAI_API_KEY=KEY", options.api_key, "the bearer token to send").secret();
  flags.real("timeout=SECONDS", options.timeout, 0.001, 86400,
             "the longest wait for a reply, or for the next part of a stream");
  flags.then([&] {
    if (!options.host && !options.port) return;
    if (flags.given(&url)) {
      throw invalid("both --url and --host or --port name the server", "give one or the other");
    }
    url = Urls{url_of_host_and_port(options)};
  });
}

template void declare_client_flags(FlagTable&, ClientOptions&, std::optional<std::string>&);
template void declare_client_flags(FlagTable&, ClientOptions&, std::vector<std::string>&);

}  // namespace shoal::client
