#include "text/output/raw_value.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/trim.h"

namespace shoal {
namespace {

constexpr size_t kLongestNumber = 64;  // Where it could be a string too.

struct Word {
  std::string_view json;
  std::string_view python;
  grammar::Types type;
};
constexpr std::array kWords{Word{"true", "True", grammar::kBoolean},
                            Word{"false", "False", grammar::kBoolean},
                            Word{"null", "None", grammar::kNull}};

// The library would pass over a byte order mark, and stop at a NUL.
bool is_json(std::string_view text) {
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos &&
         nlohmann::json::accept(text);
}

}  // namespace

std::string json_escaped(std::string_view text) {
  constexpr std::string_view kSpecial = "\"\\\n\r\t\b\f";
  constexpr std::string_view kLetters = "\"\\nrtbf";
  std::string out;
  for (const char c : text) {
    if (const size_t at = kSpecial.find(c); at != std::string_view::npos) {
      out += {'\\', kLetters[at]};
    } else if (static_cast<unsigned char>(c) < ' ') {
      out += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      out += c;
    }
  }
  return out;
}

const ArgumentType& stated_type(bool is_string) {
  static const ArgumentType kText{grammar::kString};
  static const ArgumentType kJson{grammar::kAnyType & ~grammar::kString};
  return is_string ? kText : kJson;
}

const ArgumentType& type_of_argument(const ToolSignature* tool, std::string_view key) {
  static const ArgumentType kUnknown;
  if (tool == nullptr) return kUnknown;
  const auto found = tool->parameters.find(key);
  return found != tool->parameters.end() ? found->second : tool->others;
}

RawValue::RawValue(const ArgumentType& type, bool python_words, std::string& json)
    : type_(&type), python_words_(python_words) {
  if (type.types == grammar::kString) start_string(json);
}

void RawValue::add(std::string_view text, std::string& json) {
  if (is_string_) {
    json += json_escaped(text);
    return;
  }
  held_ += text;
  if (!may_become_other_value()) start_string(json);
}

void RawValue::close(std::string& json) {
  if (!is_string_) {
    const std::string other = other_value();
    json += other;
    if (!other.empty()) return;
    start_string(json);
  }
  json += '"';
}

void RawValue::cut_off(std::string& json) { json += std::exchange(held_, {}); }

void RawValue::start_string(std::string& json) {
  is_string_ = true;
  json += '"' + json_escaped(std::exchange(held_, {}));
}

bool RawValue::may_become_other_value() const {
  if (held_.empty() || !allows(grammar::kString)) return true;
  if (held_[0] == '[') return allows(grammar::kArray);
  if (held_[0] == '{') return allows(grammar::kObject);
  if (held_.size() > kLongestNumber) return false;
  const char* in_number = allows(grammar::kFraction) ? "0123456789-+.eE" : "0123456789-";
  if (allows(grammar::kNumber) && held_.find_first_not_of(in_number) == std::string::npos)
    return true;
  return std::ranges::any_of(kWords, [&](const Word& word) {
    return allows(word.type) &&
           (word.json.starts_with(held_) || (python_words_ && word.python.starts_with(held_)));
  });
}

// Empty if there is none.
std::string RawValue::other_value() const {
  const std::string_view text = trimmed(held_);
  if (allows(grammar::kString) && (text.size() < held_.size() || type_->strings.contains(text)))
    return {};
  for (const Word& word : kWords) {
    if (text == word.python && (python_words_ || allows(word.type))) return std::string(word.json);
  }
  return std::string(is_json(text) ? text : "");
}

}  // namespace shoal
