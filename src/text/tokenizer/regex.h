#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct re_pattern_buffer;  // NOLINT(readability-identifier-naming): Oniguruma's name.

namespace shoal {

// Is told the bytes that some work is about to take, and may throw to stop it.
using WillUse = std::function<void(int64_t bytes)>;

// A compiled Oniguruma pattern over valid UTF-8. Searching is thread-safe.
class Regex {
 public:
  enum class Syntax { kTokenizers, kPython, kLiteral };
  struct Match {
    size_t begin;
    size_t end;
  };

  // Throws an Error that gives the pattern and what is wrong with it.
  Regex(std::string_view pattern, Syntax syntax);

  // The first match that begins at or after `from`. Throws an Error if it backtracks more than
  // `max_retries` times; 0 sets no limit. A long match takes memory, of which `will_use` is told.
  std::optional<Match> search(std::string_view text, size_t from, uint64_t max_retries = 0,
                              const WillUse& will_use = {}) const;

  const std::string& source() const { return source_; }
  Syntax syntax() const { return syntax_; }

 private:
  std::string source_;
  Syntax syntax_;
  std::shared_ptr<re_pattern_buffer> compiled_;
};

}  // namespace shoal
