#include "text/tokenizer/regex.h"

#include <oniguruma.h>

#include <array>
#include <limits>
#include <string>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

// Of the stack for backtracking, which may take an entry for each character of a match.
constexpr unsigned kFirstStackEntries = 1 << 16;
constexpr int64_t kStackEntryBytes = 48;

const OnigUChar* bytes_of(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.empty() ? "" : text.data());
}

std::string message_of(int status, OnigErrorInfo info = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  const int length = onig_error_code_to_str(message.data(), status, &info);
  return Utf8Repair().push(std::string(message.begin(), message.begin() + length));
}

OnigEncoding utf8() {
  static const int status = [] {
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    return onig_initialize(&encoding, 1);
  }();
  SHOAL_CHECK(status == ONIG_NORMAL);
  return ONIG_ENCODING_UTF8;
}

}  // namespace

Regex::Regex(std::string_view pattern, Syntax syntax) : source_(pattern), syntax_(syntax) {
  require_utf8(pattern, "a pattern");
  OnigSyntaxType* dialect = syntax == Syntax::kPython    ? ONIG_SYNTAX_PYTHON
                            : syntax == Syntax::kLiteral ? ONIG_SYNTAX_ASIS
                                                         : ONIG_SYNTAX_ONIGURUMA;
  OnigRegex compiled = nullptr;
  OnigErrorInfo info{};
  const int status = onig_new(&compiled, bytes_of(pattern), bytes_of(pattern) + pattern.size(),
                              ONIG_OPTION_NONE, utf8(), dialect, &info);
  if (status != ONIG_NORMAL) {
    throw invalid(fmt::format("pattern {:?} is invalid: {}", pattern, message_of(status, info)));
  }
  compiled_.reset(compiled, onig_free);
}

std::optional<Regex::Match> Regex::search(std::string_view text, size_t from, uint64_t max_retries,
                                          const WillUse& will_use) const {
  SHOAL_CHECK(text.size() <= std::numeric_limits<int>::max());
  const std::unique_ptr<OnigMatchParam, decltype(&onig_free_match_param)> limits(
      onig_new_match_param(), onig_free_match_param);
  onig_set_retry_limit_in_match_of_match_param(limits.get(), max_retries);
  onig_set_retry_limit_in_search_of_match_param(limits.get(), max_retries);

  const OnigUChar* begin = bytes_of(text);
  const OnigUChar* end = begin + text.size();
  OnigRegion region;
  onig_region_init(&region);
  int status = 0;
  for (unsigned entries = will_use ? kFirstStackEntries : 0;; entries *= 4) {
    onig_set_match_stack_limit_size_of_match_param(limits.get(), entries);
    status = onig_search_with_param(compiled_.get(), begin, end, begin + from, end, &region,
                                    ONIG_OPTION_NONE, limits.get());
    if (status != ONIGERR_MATCH_STACK_LIMIT_OVER) break;
    onig_region_free(&region, 0);
    will_use(int64_t{4} * entries * kStackEntryBytes);
  }
  std::optional<Match> match;
  if (status >= 0) match = {static_cast<size_t>(region.beg[0]), static_cast<size_t>(region.end[0])};
  onig_region_free(&region, 0);
  if (status < ONIG_MISMATCH) throw invalid(message_of(status));
  return match;
}

}  // namespace shoal
