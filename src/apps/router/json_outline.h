#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Finds the parts of JSON text without decoding them, so that a prompt of any size or depth costs
// one quick pass and reaches the worker byte for byte. Checking those parts is the worker's job.
namespace shoal::router {

class JsonOutline {
 public:
  struct Member {
    std::string_view key;  // Between its quotes, with any escapes.
    std::string_view value;
  };

  // Nothing, unless `text` looks like one object. The outline points into it.
  static std::optional<JsonOutline> of(std::string_view text);

  std::string_view text() const { return text_; }
  const std::vector<Member>& members() const { return members_; }
  // The text of the key's last value. Empty if it is absent or null.
  std::string_view operator[](std::string_view key) const;

 private:
  std::string_view text_;
  std::vector<Member> members_;
};

// The text of each item of a list. None for anything else.
std::vector<std::string_view> items_of(std::string_view list);
// How many items the text of a list has.
size_t count_items(std::string_view list);
// The text of each string that has at least `shortest` bytes, joined, up to `most` bytes.
std::string long_strings(std::string_view json, size_t shortest, size_t most);

}  // namespace shoal::router
