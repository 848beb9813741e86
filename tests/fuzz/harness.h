#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace shoal::fuzz {

// Each fuzzer defines this. Throwing an Error refuses the input; any other exception is a fault, as
// is a failed SHOAL_CHECK.
void try_input(std::string_view input);

// Cuts an input at lines of "---" into exactly `count` parts. Missing ones are empty.
std::vector<std::string_view> split_parts(std::string_view input, size_t count);

// An empty folder for one input's files.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  const std::filesystem::path& path() const { return path_; }
  void write(const char* name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace shoal::fuzz
