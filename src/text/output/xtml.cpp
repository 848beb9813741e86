#include "text/output/xtml.h"

#include <algorithm>

namespace shoal {

std::string_view before_cut_tag(std::string_view text, Scanner::Markers tags) {
  for (const std::string_view token : {kXtmlOpen, kXtmlClose}) {
    const size_t at = text.rfind(token);
    const auto is_cut = [&](std::string_view tag) { return tag.starts_with(text.substr(at)); };
    if (at != std::string_view::npos && std::ranges::any_of(tags, is_cut))
      return text.substr(0, at);
  }
  return text;
}

std::string ContentUnwrapper::push(std::string_view text) {
  scanner_.push(text);
  return advance();
}

std::string ContentUnwrapper::finish() {
  scanner_.end();
  return advance();
}

std::string ContentUnwrapper::advance() {
  std::string sure;
  for (;;) {
    const auto unless_in_calls = [&](std::string_view tag) { return in_calls_ ? "" : tag; };
    const Scanner::Markers tags{unless_in_calls(tags_.content_begin),
                                unless_in_calls(tags_.content_end), unless_in_calls(calls_begin_),
                                tags_.end};
    const auto [words, tag] = scanner_.peek_until(tags);
    sure += tag.empty() && scanner_.ended() ? before_cut_tag(words, tags) : words;
    scanner_.skip(words.size());
    const bool may_be_last = tag == tags_.end && scanner_.rest() == tag;
    if (tag.empty() || (in_calls_ && may_be_last)) return sure;
    in_calls_ |= tag == calls_begin_;
    if (in_calls_) sure += tag;
    scanner_.skip(tag.size());
  }
}

}  // namespace shoal
