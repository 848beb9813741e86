#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

// Says where a run of a prompt came from.
struct Mark {
  uint32_t source = 0;
  bool literal = false;  // No control token may take in any of its bytes.
  bool apart = false;    // It is encoded by itself, so no token spans its edges.

  bool operator==(const Mark&) const = default;
};

// Text whose marks follow its bytes as it is cut and joined. What a template wrote has none.
class MarkedText {
 public:
  struct Run {
    size_t begin = 0;
    size_t end = 0;
    Mark mark;
  };

  MarkedText() = default;
  explicit MarkedText(std::string text) : text_(std::move(text)) {}
  MarkedText(std::string text, Mark mark);

  const std::string& str() const { return text_; }
  size_t size() const { return text_.size(); }
  std::span<const Run> runs() const { return runs_; }  // In order, and none is empty.

  MarkedText& append(std::string_view unmarked);
  MarkedText& append(const MarkedText& other) { return append(other, other.text_); }
  // `part` is a view of other.str(), here and below.
  MarkedText& append(const MarkedText& other, std::string_view part);
  MarkedText slice(std::string_view part) const;

  // `change` of the whole text. A mark moves to where `change` of its own run would put it, which
  // is exact for a change that takes each character by itself.
  MarkedText changed(const std::function<std::string(std::string_view)>& change) const;

  // Whether `part` holds a literal byte.
  bool has_literal(std::string_view part) const;

 private:
  std::span<const Run> runs_in(std::string_view part) const;
  void add(Run run);

  std::string text_;
  std::vector<Run> runs_;
};

// Each of `parts` is a MarkedText or plain text.
template <typename... Parts>
MarkedText concatenated(const Parts&... parts) {
  MarkedText text;
  (text.append(parts), ...);
  return text;
}

}  // namespace shoal
