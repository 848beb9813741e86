#include "flags/numbers.h"

#include <charconv>
#include <optional>

#include "base/ascii.h"
#include "base/error.h"
#include "base/trim.h"

namespace shoal {
namespace {

// A script saved on Windows leaves a carriage return on a line's last word, and Python takes 8_192.
std::string plain_number(std::string_view text) {
  std::string digits = lower_case(trimmed(text));
  std::erase(digits, '_');
  return digits.substr(digits.starts_with('+') ? 1 : 0);
}

template <class T>
std::optional<T> whole_text_as(const std::string& digits) {
  const char* end = digits.data() + digits.size();
  T value{};
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
}

std::optional<int64_t> count_from(const std::string& digits) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"k", 1e3}, {"m", 1e6}, {"g", 1e9}, {"ki", 0x1p10}, {"mi", 0x1p20}, {"gi", 0x1p30}};
  for (const auto& [suffix, scale] : kUnits) {
    if (!digits.ends_with(suffix)) continue;
    const auto count = whole_text_as<double>(digits.substr(0, digits.size() - suffix.size()));
    return count ? whole_text_as<int64_t>(fmt::format("{:.0f}", *count * scale)) : std::nullopt;
  }
  return whole_text_as<int64_t>(digits);
}

template <class T>
T within(std::string_view subject, std::string_view text, std::optional<T> value, T least, T most) {
  if (value && *value >= least && *value <= most) return *value;
  throw invalid(fmt::format("{} is {:?}", subject, text),
                fmt::format("give a {}number from {} to {}", std::is_integral_v<T> ? "whole " : "",
                            least, most));
}

}  // namespace

int64_t parse_integer(const std::string& subject, const std::string& text, int64_t least,
                      int64_t most) {
  return within(subject, text, count_from(plain_number(text)), least, most);
}

double parse_real(const std::string& subject, const std::string& text, double least, double most) {
  return within(subject, text, whole_text_as<double>(plain_number(text)), least, most);
}

}  // namespace shoal
