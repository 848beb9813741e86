#include "base/sha256.h"

#include "base/hasher.h"

namespace shoal {

std::string sha256(std::string_view bytes) {
  Hasher hasher;
  hasher.add(std::as_bytes(std::span(bytes)));
  const std::vector<unsigned char> digest = hasher.finish();
  return {digest.begin(), digest.end()};
}

}  // namespace shoal
