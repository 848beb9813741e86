#include "net/http/access.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "base/ascii.h"
#include "base/sha256.h"

namespace shoal::http {
namespace {

bool carries(std::string_view authorization, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  if (lower_case(authorization.substr(0, kScheme.size())) != kScheme) return false;
  authorization.remove_prefix(
      std::min(authorization.find_first_not_of(' ', kScheme.size()), authorization.size()));
  // Digests have one length, so the comparison does not stop at the shorter text's end.
  const std::string wanted = sha256(key);
  return CRYPTO_memcmp(sha256(authorization).data(), wanted.data(), wanted.size()) == 0;
}

}  // namespace

std::optional<Error> Keys::refusal(Access access, std::string_view authorization) const {
  const bool needs_admin = access == Access::kAdmin && !admin.empty();
  const std::string& key = needs_admin ? admin : user;
  if (access == Access::kAnyone || key.empty() || carries(authorization, key)) return std::nullopt;
  return invalid(
      fmt::format("the {}API key is missing or wrong", needs_admin ? "admin " : ""),
      "send it as Authorization: Bearer KEY, or as x-api-key with no Authorization header");
}

std::optional<Error> Keys::weight_refusal() const {
  if (!admin.empty() || allow_weight_updates) return std::nullopt;
  return invalid("this route changes what is served, and there is no admin key",
                 "start with --admin-api-key, or with --allow-weight-updates if every caller is "
                 "trusted");
}

}  // namespace shoal::http
