#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace shoal {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

struct Prefix {
  enum class State { kWhole, kUnfinished, kBroken };
  size_t length;
  State state;
};

// Measures the first character by Unicode's table of well-formed byte sequences.
Prefix first_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, Prefix::State::kWhole};
  if (lead < 0xC2 || lead > 0xF4) return {1, Prefix::State::kBroken};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, Prefix::State::kUnfinished};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {i, Prefix::State::kBroken};
    low = 0x80;
    high = 0xBF;
  }
  return {length, Prefix::State::kWhole};
}

// Of the first byte at or after `offset` that is not ASCII, or the text's size.
size_t end_of_ascii(std::string_view text, size_t offset) {
  for (uint64_t word = 0; offset + sizeof word <= text.size(); offset += sizeof word) {
    std::memcpy(&word, text.data() + offset, sizeof word);
    if ((word & 0x8080808080808080) != 0) break;
  }
  while (offset < text.size() && (text[offset] & 0x80) == 0) ++offset;
  return offset;
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// Any other character changes only if one of these follows it.
bool may_change_in_nfc(char32_t character) {
  const utf8proc_property_t* property = utf8proc_get_property(static_cast<int32_t>(character));
  const bool decomposes = property->decomp_seqindex != UINT16_MAX && property->decomp_type == 0;
  return decomposes || leans_back(character);
}

// utf8proc's one-call form orders marks in quadratic time, so its steps are taken here.
void append_nfc(std::string& composed, std::string_view text) {
  std::vector<int32_t> characters;
  for (size_t offset = 0; offset < text.size();) {
    std::array<int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(next_character(text, offset)), parts.data(),
                                parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    SHOAL_CHECK(count > 0 && count <= std::ssize(parts));
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  for (auto marks = characters.begin(); marks != characters.end();) {
    const auto end = std::ranges::find(marks, characters.end(), 0, combining_class);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = std::find_if(end, characters.end(), combining_class);
  }
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are bit flags.
  const auto compose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), compose));
  for (const int32_t character : characters) append_character(composed, character);
}

}  // namespace

void require_utf8(std::string_view text, std::string_view subject) {
  for (size_t offset = 0; (offset = end_of_ascii(text, offset)) < text.size();) {
    const Prefix prefix = first_character(text.substr(offset));
    if (prefix.state != Prefix::State::kWhole) {
      throw invalid(fmt::format("{} is not valid UTF-8 at byte {}", subject, offset),
                    "encode it as UTF-8");
    }
    offset += prefix.length;
  }
}

std::string Utf8Repair::push(std::string_view bytes) {
  unfinished_ += bytes;
  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const Prefix prefix = first_character(rest);
    if (prefix.state == Prefix::State::kUnfinished) break;
    text += prefix.state == Prefix::State::kWhole ? rest.substr(0, prefix.length) : kReplacement;
    rest.remove_prefix(prefix.length);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string Utf8Repair::finish() {
  std::string text(unfinished_.empty() ? "" : kReplacement);
  unfinished_.clear();
  return text;
}

char32_t next_character(std::string_view text, size_t& offset) {
  if (offset < text.size() && (text[offset] & 0x80) == 0) return text[offset++];
  int32_t character = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data() + offset),
                                       std::ssize(text) - static_cast<int64_t>(offset), &character);
  SHOAL_CHECK(length > 0, "no character at byte {} of {}", offset, text.size());
  offset += length;
  return character;
}

char32_t previous_character(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && is_continuation_byte(text[offset])) --offset;
  size_t start = offset;
  return next_character(text, start);
}

void append_character(std::string& text, char32_t character) {
  std::array<uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(character), bytes.data());
  text.append(bytes.begin(), bytes.begin() + length);
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation_byte);
}

bool is_white_space(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  return character == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

bool is_python_space(char32_t character) {
  return is_white_space(character) || (character >= 0x1C && character <= 0x1F);
}

bool leans_back(char32_t character) {
  const utf8proc_property_t* property = utf8proc_get_property(static_cast<int32_t>(character));
  const bool is_mark =
      property->category >= UTF8PROC_CATEGORY_MN && property->category <= UTF8PROC_CATEGORY_ME;
  const bool ends_hangul_syllable = character >= 0x1161 && character <= 0x11C2;
  return is_mark || ends_hangul_syllable || property->comb_issecond != 0;
}

std::string to_nfc(std::string_view text) {
  std::string composed;
  composed.reserve(text.size());
  size_t done = 0;
  for (size_t offset = 0; (offset = end_of_ascii(text, offset)) < text.size();) {
    size_t begin = offset;
    if (!may_change_in_nfc(next_character(text, offset))) continue;
    if (begin > 0) previous_character(text, begin);
    offset = text.size() - strip_left(text.substr(offset), may_change_in_nfc).size();
    composed += text.substr(done, begin - done);
    append_nfc(composed, text.substr(begin, offset - begin));
    done = offset;
  }
  composed += text.substr(done);
  return composed;
}

}  // namespace shoal
