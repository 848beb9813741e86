#pragma once

// Its users link OpenSSL::Crypto.

#include <openssl/evp.h>

#include <memory>
#include <span>
#include <vector>

#include "base/error.h"

namespace shoal {

// A hash of bytes that come in pieces.
class Hasher {
 public:
  explicit Hasher(const EVP_MD* kind = EVP_sha256()) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
    SHOAL_CHECK(context_ && EVP_DigestInit_ex(context_.get(), kind, nullptr) == 1);
  }

  void add(std::span<const std::byte> bytes) {
    SHOAL_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  }

  std::vector<unsigned char> finish() {
    std::vector<unsigned char> digest(EVP_MD_CTX_get_size(context_.get()));
    SHOAL_CHECK(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
    return digest;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_;
};

}  // namespace shoal
