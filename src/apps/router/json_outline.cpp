#include "apps/router/json_outline.h"

#include <algorithm>
#include <cstdint>
#include <ranges>

#include "base/trim.h"

namespace shoal::router {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMostMembers = 4096;
constexpr size_t kRunBytes = 64;

// The place of the quote that closes the string which opens at `open`.
size_t closing_quote(std::string_view text, size_t open) {
  for (size_t at = text.find('"', open + 1); at != kNone; at = text.find('"', at + 1)) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return kNone;
}

// Whether `text` starts with a whole run that has no quote or bracket, as most of a list of token
// ids does. With no early exit, the loop compiles to vector code.
bool starts_with_flat_run(std::string_view text) {
  if (text.size() < kRunBytes) return false;
  uint8_t marks = 0;
  for (size_t i = 0; i < kRunBytes; ++i) {
    const auto is = [&](char mark) { return static_cast<uint8_t>(text[i] == mark); };
    marks |= is('"') | is('[') | is(']') | is('{') | is('}');
  }
  return marks == 0;
}

// The place of the comma or bracket that follows the first value in `text`.
size_t end_of_value(std::string_view text) {
  size_t depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (depth > 0 && at % kRunBytes == 0 && starts_with_flat_run(text.substr(at))) {
      at += kRunBytes - 1;
    } else if (c == '"') {
      at = closing_quote(text, at);
      if (at == kNone) break;
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ',' || c == ']' || c == '}') {
      if (depth == 0) return at;
      if (c != ',') --depth;
    }
  }
  return kNone;
}

void for_each_item(std::string_view list, const auto& visit) {
  while (list.starts_with('[') || list.starts_with(',')) {
    list = trimmed(list.substr(1));
    if (list.starts_with(']')) break;
    const std::string_view item = list.substr(0, end_of_value(list));
    visit(item);
    list.remove_prefix(item.size());
  }
}

}  // namespace

std::optional<JsonOutline> JsonOutline::of(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text = trimmed(text);
  if (!text.starts_with('{')) return std::nullopt;
  JsonOutline outline;
  outline.text_ = text;
  if (trimmed(text.substr(1)) == "}") return outline;
  do {
    text = trimmed(text.substr(1));
    const size_t key_end = text.starts_with('"') ? closing_quote(text, 0) : kNone;
    if (key_end == kNone || outline.members_.size() == kMostMembers) return std::nullopt;
    const std::string_view key = text.substr(1, key_end - 1);
    text = trimmed(text.substr(key_end + 1));
    const size_t end = text.starts_with(':') ? end_of_value(text) : kNone;
    if (end == kNone) return std::nullopt;
    outline.members_.push_back({key, trimmed(text.substr(1, end - 1))});
    text.remove_prefix(end);
  } while (text.starts_with(','));
  return text == "}" ? std::optional(std::move(outline)) : std::nullopt;
}

std::string_view JsonOutline::operator[](std::string_view key) const {
  const auto backwards = std::views::reverse(members_);
  const auto found = std::ranges::find(backwards, key, &Member::key);
  return found == backwards.end() || found->value == "null" ? "" : found->value;
}

std::vector<std::string_view> items_of(std::string_view list) {
  std::vector<std::string_view> items;
  for_each_item(list, [&](std::string_view item) { items.push_back(item); });
  return items;
}

size_t count_items(std::string_view list) {
  size_t items = 0;
  for_each_item(list, [&](std::string_view /*item*/) { ++items; });
  return items;
}

std::string long_strings(std::string_view json, size_t shortest, size_t most) {
  std::string joined;
  for (size_t open = json.find('"'); open != kNone && joined.size() < most;) {
    const size_t close = closing_quote(json, open);
    if (close == kNone) break;
    if (close - open > shortest)
      joined += json.substr(open + 1, std::min(close - open - 1, most - joined.size()));
    open = json.find('"', close + 1);
  }
  return joined;
}

}  // namespace shoal::router
