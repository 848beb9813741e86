#pragma once

#include <string>
#include <string_view>

#include "text/output/tool_signature.h"

namespace shoal {

// The inside of a JSON string. It goes byte by byte, so a piece may end inside a character.
std::string json_escaped(std::string_view text);

// What an argument may be: by a tag that says whether it is a string, or by its tool's schema. The
// tool may be null.
const ArgumentType& stated_type(bool is_string);
const ArgumentType& type_of_argument(const ToolSignature* tool, std::string_view key);

// Turns an argument that is written without quotes into JSON, as its pieces arrive.
//
// If it may be a string, it is one, exactly as written, unless all of it spells a value of another
// type that it may have. It streams from the first byte that rules those out. If it may not be a
// string, it is one only for want of any other reading.
class RawValue {
 public:
  // `type` must outlive it. With `python_words`, True, False and None count beside a string too.
  RawValue(const ArgumentType& type, bool python_words, std::string& json);

  void add(std::string_view text, std::string& json);
  void close(std::string& json);
  void cut_off(std::string& json);

 private:
  bool allows(grammar::Types types) const { return (type_->types & types) != 0; }
  bool may_become_other_value() const;
  std::string other_value() const;
  void start_string(std::string& json);

  const ArgumentType* type_;
  bool python_words_;
  bool is_string_ = false;
  std::string held_;
};

}  // namespace shoal
