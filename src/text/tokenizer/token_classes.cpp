#include "text/tokenizer/token_classes.h"

#include <utf8proc.h>

#include <array>
#include <unordered_map>

#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

// As tokenizer.json spells it: bytes that do not print stand for characters from U+0100 on.
std::string byte_level_spelling(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    const int shifted = byte <= 0x20 ? byte : byte == 0xAD ? 67 : byte - 0x7F + 33;
    const bool prints = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    append_character(text, prints ? byte : 0x100 + shifted);
  }
  return text;
}

// NFKD with no marks, in lower case, with each run of ASCII blanks as one space.
std::string folded(std::string_view text) {
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are bit flags.
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_STRIPMARK);
  std::string out;
  for (size_t offset = 0; offset < text.size();) {
    std::array<int32_t, 18> parts{};  // No decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(next_character(text, offset)),
                                               parts.data(), parts.size(), options, nullptr);
    for (const int32_t part : std::span(parts).first(count)) {
      const bool is_blank = part == ' ' || part == '\t' || part == '\r' || part == '\n';
      if (is_blank && out.ends_with(' ')) continue;
      append_character(out, is_blank ? ' ' : utf8proc_tolower(part));
    }
  }
  return out;
}

std::string class_name(const Tokenizer& tokenizer, TokenId id) {
  std::string text = tokenizer.decode({&id, 1}, /*skip_special_tokens=*/false);
  if (text.find("\uFFFD") != std::string::npos)
    return byte_level_spelling(tokenizer.token_bytes(id));
  std::string name = folded(text);
  if (name != " ")
    name = std::string(strip_right(strip_left(name, is_white_space), is_white_space));
  return name.empty() ? text : name;
}

}  // namespace

std::vector<int32_t> token_classes(const Tokenizer& tokenizer) {
  std::unordered_map<std::string, int32_t> numbers;
  std::vector<int32_t> classes(tokenizer.size());
  for (TokenId id = 0; id < tokenizer.size(); ++id)
    classes[id] = numbers.emplace(class_name(tokenizer, id), numbers.size()).first->second;
  return classes;
}

}  // namespace shoal
