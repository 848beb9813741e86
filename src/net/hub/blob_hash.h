#pragma once

#include <filesystem>
#include <string>

#include "base/hasher.h"
#include "net/hub/listing.h"

namespace shoal {

// The hash that names a file on the hub: SHA-256 for a large file, and Git's SHA-1 for the rest.
class BlobHash {
 public:
  explicit BlobHash(const RemoteFile& file);

  void add(std::string_view bytes);
  void add_file(const std::filesystem::path& path);  // Throws filesystem_error.
  std::string finish();

 private:
  Hasher hasher_;
};

}  // namespace shoal
