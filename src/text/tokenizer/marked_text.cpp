#include "text/tokenizer/marked_text.h"

#include <algorithm>

#include "text/tokenizer/unicode.h"

namespace shoal {

MarkedText::MarkedText(std::string text, Mark mark) : text_(std::move(text)) {
  add({0, text_.size(), mark});
}

void MarkedText::add(Run run) {
  if (run.begin == run.end) return;
  if (!runs_.empty() && runs_.back().end == run.begin && runs_.back().mark == run.mark &&
      !run.mark.apart) {
    runs_.back().end = run.end;
  } else {
    runs_.push_back(run);
  }
}

std::span<const MarkedText::Run> MarkedText::runs_in(std::string_view part) const {
  if (part.empty()) return {};
  const size_t begin = part.data() - text_.data();
  const auto first = std::ranges::upper_bound(runs_, begin, {}, &Run::end);
  return {first,
          std::ranges::lower_bound(first, runs_.end(), begin + part.size(), {}, &Run::begin)};
}

MarkedText& MarkedText::append(std::string_view unmarked) {
  text_ += unmarked;
  return *this;
}

MarkedText& MarkedText::append(const MarkedText& other, std::string_view part) {
  for (const Run& run : other.runs_in(part)) {
    const size_t begin = part.data() - other.text_.data();
    add({size() + std::max(run.begin, begin) - begin,
         size() + std::min(run.end - begin, part.size()), run.mark});
  }
  return append(part);
}

MarkedText MarkedText::slice(std::string_view part) const {
  MarkedText sliced;
  sliced.append(*this, part);
  return sliced;
}

MarkedText MarkedText::changed(const std::function<std::string(std::string_view)>& change) const {
  MarkedText result(change(text_));
  size_t from = 0;
  size_t to = 0;
  const auto advance = [&](size_t end) {
    to = end == size()
             ? result.size()
             : std::min(to + change(std::string_view(text_).substr(from, end - from)).size(),
                        result.size());
    while (to < result.size() && is_continuation_byte(result.text_[to])) ++to;
    from = end;
    return to;
  };
  for (const Run& run : runs_) result.add({advance(run.begin), advance(run.end), run.mark});
  return result;
}

bool MarkedText::has_literal(std::string_view part) const {
  return std::ranges::any_of(runs_in(part), [](const Run& run) { return run.mark.literal; });
}

}  // namespace shoal
