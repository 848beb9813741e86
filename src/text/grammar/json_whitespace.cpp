#include "text/grammar/json_whitespace.h"

#include "base/error.h"
#include "text/grammar/regular/expression.h"

namespace shoal {
namespace {

// Enough to indent deep JSON. With no bound, a weak model writes white space until it is cut off.
constexpr int64_t kLongestBlankRun = 32;
constexpr int kMaxStates = 1024;
constexpr std::string_view kFlag = "--constrained-json-whitespace-pattern";
constexpr const char* kRemedy = R"(give one such as '[\n\t ]*', '[\n ]{0,8}' or ' ?')";

}  // namespace

std::string blanks_pattern(int64_t longest) { return fmt::format("[ \t\r\n]{{0,{}}}", longest); }

grammar::Automaton blanks_up_to(int64_t longest) {
  return grammar::whole_match_automaton(blanks_pattern(longest));
}

std::optional<grammar::Automaton> json_blanks(bool compact,
                                              const std::optional<std::string>& pattern) {
  if (!pattern) return compact ? std::nullopt : std::optional(blanks_up_to(kLongestBlankRun));
  if (compact) {
    throw invalid(
        fmt::format("{} cannot be used with --constrained-json-disable-any-whitespace", kFlag),
        "give one of them");
  }
  const auto refusal = [&](std::string_view problem) {
    return invalid(fmt::format("{} '{}' {}", kFlag, *pattern, problem), kRemedy);
  };
  grammar::Automaton blanks;
  try {
    blanks = grammar::whole_match_automaton(*pattern);
  } catch (const Error& error) {
    throw refusal(fmt::format("cannot be used: {}", error.what()));
  }
  const grammar::CharSet others = blanks.alphabet() - grammar::CharSet::of(U" \t\r\n");
  if (!others.empty()) {
    throw refusal(
        fmt::format("allows U+{:04X}, which is not white space in JSON", uint32_t{others.first()}));
  }
  if (blanks.empty()) throw refusal("matches nothing");
  if (blanks.size() > kMaxStates)
    throw refusal(fmt::format("needs more than {} states", kMaxStates));
  return blanks;
}

}  // namespace shoal
