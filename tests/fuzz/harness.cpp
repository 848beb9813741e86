#include "fuzz/harness.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace shoal::fuzz {

std::vector<std::string_view> split_parts(std::string_view input, size_t count) {
  constexpr std::string_view kRule = "\n---\n";
  std::vector<std::string_view> parts;
  while (parts.size() + 1 < count) {
    parts.push_back(input.substr(0, input.find(kRule)));
    input.remove_prefix(std::min(parts.back().size() + kRule.size(), input.size()));
  }
  parts.push_back(input);
  return parts;
}

Folder::Folder() {
  std::string name = std::filesystem::temp_directory_path() / "shoal-fuzz-XXXXXX";
  SHOAL_CHECK(mkdtemp(name.data()) != nullptr, "cannot make {}", name);
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void Folder::write(const char* name, std::string_view bytes) const {
  std::ofstream file(path_ / name, std::ios::binary);
  SHOAL_CHECK((file << bytes).flush().good(), "cannot write {}", name);
}

}  // namespace shoal::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    shoal::fuzz::try_input({data, size});
  } catch (const shoal::Error& error) {
    SHOAL_CHECK(*error.what() != '\0', "a refusal gives no cause");
  }
  return 0;
}
