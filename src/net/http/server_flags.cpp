#include "net/http/server_flags.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "base/machine.h"
#include "base/split.h"
#include "base/trim.h"
#include "net/http/tls.h"
#include "net/http/url.h"

namespace shoal::http {
namespace {

// A header cannot carry white space around a key, and a secret's file often ends in a line break.
void clean_key(const std::string& source, std::string& key) {
  key = std::string(trimmed(key));
  if (key.empty()) {
    throw invalid(source + " is empty",
                  fmt::format("give a key, or drop the {} to serve without one",
                              source.starts_with("--") ? "flag" : "variable"));
  }
  if ((key.starts_with("${") && key.ends_with('}')) ||
      (key.starts_with("$(") && key.ends_with(')'))) {
    throw invalid(source + " names a variable, which nothing has expanded",
                  "give the key itself, or set SHOAL_API_KEY or SHOAL_ADMIN_API_KEY");
  }
  if (key.find_first_of("\r\n") != std::string::npos) {
    throw invalid(source + " holds a line break", "give one key, on one line");
  }
}

std::vector<std::string> listed_names(const std::vector<std::string>& values) {
  std::vector<std::string> names;
  for (const std::string& value : values) {
    for (const std::string_view name : split(value, ',')) {
      if (!trimmed(name).empty()) names.push_back(lower_case(trimmed(name)));
    }
  }
  return names;
}

// As browsers send them: with no path, and no port if it is the usual one.
void clean_origins(const std::string& source, std::vector<std::string>& origins) {
  origins = listed_names(origins);
  for (std::string& origin : origins) {
    if (origin == "*" || origin == "null" || origin.ends_with("://")) continue;
    if (origin.ends_with('/')) origin.pop_back();
    const size_t host = origin.find("://");
    if (host == std::string::npos || origin.find_first_of("/* ", host + 3) != std::string::npos ||
        origin.find_first_of("\"'") != std::string::npos || origin.starts_with('[')) {
      throw invalid(fmt::format("{} has {:?}, which is no origin", source, origin),
                    "write each like https://chat.example.com, or give * for all");
    }
    const std::string_view usual_port = origin.starts_with("https:") ? ":443" : ":80";
    if (origin.ends_with(usual_port)) origin.resize(origin.size() - usual_port.size());
  }
}

void clean_host_names(const std::string& source, std::vector<std::string>& names) {
  names = listed_names(names);
  for (std::string& name : names) {
    if (name == "*") continue;
    try {
      name = parse_url(name).host;
    } catch (const Error&) {
      throw invalid(fmt::format("{} has {:?}, which is no host's name", source, name),
                    "write each in full, like llm.example.com, or give * for all");
    }
    if (name.ends_with('.')) name.pop_back();
  }
}

void declare_tls(FlagTable& flags, std::optional<TlsFiles>& tls) {
  auto& files = flags.keep<TlsFiles>();
  const FlagSection https = flags.section("HTTPS");
  flags
      .text("ssl-certfile|tls-cert-path=PEM", files.certificate,
            "serve HTTPS, with this certificate and its chain")
      .never_blank();
  flags.text("ssl-keyfile|tls-key-path=PEM", files.key, "the certificate's private key")
      .by_default("--ssl-certfile")
      .never_blank();
  flags
      .text("ssl-keyfile-password=TEXT", files.password, "the password of an encrypted private key")
      .secret();
  flags.text("ssl-ca-certs=FILE", files.authorities,
             "more of the certificate's chain; clients need no certificate");
  flags.sets("enable-ssl-refresh", files.refresh,
             "read the certificate's files again when they change");
  flags.then([&, https] {
    const Flag* given = flags.first_given(https);
    if (given == nullptr) return;
    if (files.certificate.empty()) {
      throw invalid(given->source + " asks for HTTPS, and there is no certificate",
                    "give --ssl-certfile and --ssl-keyfile");
    }
    if (!flags.given(&files.key)) files.key = files.certificate;
    tls = files;
  });
}

}  // namespace

void declare_keys(FlagTable& flags, Keys& keys) {
  flags
      .text("api-key|SHOAL_API_KEY=KEY", keys.user,
            "the bearer token for every route but health checks and /metrics")
      .secret()
      .never_blank()
      .checked([&](const std::string& source) { clean_key(source, keys.user); });
  flags
      .text("admin-api-key|SHOAL_ADMIN_API_KEY=KEY", keys.admin,
            "the bearer token for admin routes, such as /flush_cache")
      .by_default("--api-key")
      .secret()
      .never_blank()
      .checked([&](const std::string& source) { clean_key(source, keys.admin); });
}

void declare_server_flags(FlagTable& flags, ServerOptions& options) {
  options.port = 30000;
  flags.section("Server");
  flags.text("host=ADDRESS", options.host, "the address to listen on")
      .checked([&](const std::string& source) {
        if (!trimmed(options.host).empty()) return;
        throw invalid(source + " is empty", "give an address, such as 0.0.0.0 for every interface");
      });
  flags.integer("port=N", options.port, 0, UINT16_MAX,
                "the port to listen on; 0 takes any free one");
  declare_keys(flags, options.keys);
  flags.sets("allow-weight-updates", options.keys.allow_weight_updates,
             "open the routes that change the model or its adapters, and pause it, with no "
             "--admin-api-key");
  flags
      .text("cors-allowed-origins*ORIGIN", options.origins,
            "the web pages that may call this server, or * for all")
      .checked([&](const std::string& source) { clean_origins(source, options.origins); });
  flags
      .text("allowed-hosts*NAME", options.host_names,
            "more names that a Host header may have, if the server is on loopback with no key")
      .checked([&](const std::string& source) { clean_host_names(source, options.host_names); });
  declare_tls(flags, options.tls);
}

void check_tls_files(const TlsFiles& files) { const TlsIdentity loaded(files); }

void declare_request_memory(FlagTable& flags, int64_t& bytes) {
  auto& gib = flags.keep<std::optional<double>>();
  Flag& flag = flags.real("request-memory-gib=X", gib, 0.0625, 65536,
                          "host memory for the requests and replies in progress");
  flag.by_default("1/16 of the host's, from 0.5 to 16");
  flag.field = &bytes;  // The one that callers can ask given() about.
  flags.then([&] {
    bytes = gib ? static_cast<int64_t>(*gib * kGiB)
                : std::clamp(total_memory_bytes() / 16, 512 * kMiB, 16 * kGiB);
    gib = static_cast<double>(bytes) / kGiB;
  });
}

}  // namespace shoal::http
