// Stands in for libFuzzer: tries each file of a folder once. Those named bad-* must be refused, and
// the others must not, or they would lead a fuzzer no further than its first check.

#include "base/error.h"
#include "base/files.h"
#include "fuzz/harness.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test.
  SHOAL_CHECK(argc == 2 && !std::filesystem::is_empty(argv[1]), "give a folder of inputs");
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(argv[1])) {
    const std::string input = shoal::read_file(file);
    std::string refusal;
    try {
      shoal::fuzz::try_input(input);
    } catch (const shoal::Error& error) {
      refusal = error.what();
    }
    SHOAL_CHECK(refusal.empty() != file.filename().string().starts_with("bad-"), "{}: {}",
                file.string(), refusal.empty() ? "accepted" : refusal);
  }
}
