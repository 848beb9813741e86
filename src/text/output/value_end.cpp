#include "text/output/value_end.h"

#include <fmt/format.h>

#include <algorithm>

namespace shoal {
namespace {

constexpr size_t kLongestLookAhead = 256;  // Which keeps the time linear.

// Whether white space and one of `markers` come next, and if so moves past them. A reply that ends
// before that is known counts as a yes. Unset while more text could change the answer.
std::optional<bool> take_next(std::string_view& text, Scanner::Markers markers, bool is_all) {
  const size_t blanks =
      std::min(text.substr(0, kLongestLookAhead + 1).find_first_not_of(kBlanks), text.size());
  if (blanks > kLongestLookAhead) return false;
  text.remove_prefix(blanks);
  for (const std::string_view marker : markers) {
    if (marker.empty() || !(text.starts_with(marker) || marker.starts_with(text))) continue;
    if (text.size() < marker.size() && !is_all) return std::nullopt;
    text.remove_prefix(std::min(marker.size(), text.size()));
    return true;
  }
  return false;
}

}  // namespace

ValueEnd::ValueEnd(const ToolFormat& format, std::span<const ToolSignature> tools)
    : format_(format),
      tags_(*format.tags),
      tools_(tools),
      padded_end_(fmt::format("{}{}", tags_.padding, tags_.end)),
      padded_call_end_(fmt::format("{}{}", tags_.padding, format.call_end)) {
  if (!tags_.padding.empty()) padded_begin_ = fmt::format("{}{}", tags_.padding, tags_.begin);
}

ValueEnd::Part ValueEnd::read(Scanner& text, const ToolSignature* tool) const {
  const std::string_view all = text.rest();
  for (size_t size = 0;; ++size, text.skip(1)) {
    const auto [words, marker] =
        text.peek_until({padded_end_, tags_.end, padded_call_end_, padded_begin_});
    size += words.size();
    text.skip(words.size());
    if (marker.empty()) return {all.substr(0, size)};
    const std::optional<bool> ends =
        ends_value(marker, text.rest().substr(marker.size()), text.ended(), tool);
    if (!ends) return {all.substr(0, size)};
    if (!*ends) continue;
    if (marker.ends_with(tags_.end)) text.skip(marker.size());
    return {all.substr(0, size), true};
  }
}

std::optional<bool> ValueEnd::ends_value(std::string_view marker, std::string_view after,
                                         bool is_all, const ToolSignature* tool) const {
  if (marker.ends_with(tags_.end)) {
    if (!tags_.end_is_common) return true;
    return take_next(after, {tags_.begin, format_.call_end, format_.block_end}, is_all);
  }
  // With the end tag forgotten: a line that opens another of the tool's parameters,
  if (marker == padded_begin_) {
    const size_t key = after.substr(0, kLongestLookAhead).find(tags_.value_begin);
    if (key != std::string_view::npos) {
      return tool != nullptr && tool->parameters.contains(after.substr(0, key));
    }
    return is_all || after.size() >= kLongestLookAhead ? std::optional(false) : std::nullopt;
  }
  // or the end of the block, before nothing or a call of one of the tools.
  for (const std::string_view next : {format_.block_end, format_.block_begin, format_.call_begin}) {
    const std::optional<bool> follows = next.empty() ? true : take_next(after, {next}, is_all);
    if (follows != true) return follows;
  }
  std::optional<bool> ends = is_all && after.empty();
  for (size_t i = 0; i < tools_.size() && ends != true; ++i) {
    std::string_view name = after;
    if (const auto follows = take_next(name, {tools_[i].name}, is_all); follows != false)
      ends = follows;
  }
  return ends;
}

}  // namespace shoal
