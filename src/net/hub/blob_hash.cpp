#include "net/hub/blob_hash.h"

#include <fmt/ranges.h>

#include <fstream>
#include <vector>

#include "base/arithmetic.h"

namespace shoal {
namespace {

bool is_in_git(const RemoteFile& file) {
  constexpr size_t kSha256Digits = 64;
  return file.blob.size() != kSha256Digits;
}

}  // namespace

BlobHash::BlobHash(const RemoteFile& file) : hasher_(is_in_git(file) ? EVP_sha1() : EVP_sha256()) {
  if (is_in_git(file)) add(fmt::format("blob {}{}", file.bytes, '\0'));
}

void BlobHash::add(std::string_view bytes) { hasher_.add(std::as_bytes(std::span(bytes))); }

void BlobHash::add_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> block(kMiB);
  while (file) {
    file.read(block.data(), std::ssize(block));
    add({block.data(), static_cast<size_t>(file.gcount())});
  }
  if (!file.eof()) {
    throw std::filesystem::filesystem_error("read", path, {errno, std::generic_category()});
  }
}

std::string BlobHash::finish() { return fmt::format("{:02x}", fmt::join(hasher_.finish(), "")); }

}  // namespace shoal
