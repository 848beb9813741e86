#include "text/output/reasoning.h"

#include <utility>

#include "base/trim.h"
#include "text/output/xtml.h"

namespace shoal {

std::optional<ReasoningStart> reasoning_start_after(std::string_view prompt_tail) {
  prompt_tail = trimmed(prompt_tail);
  for (const ReplyTags& tags : {kThinkTags, kXtmlTags}) {
    if (prompt_tail.ends_with(tags.think_begin)) return ReasoningStart::kInside;
    if (prompt_tail.ends_with(tags.wrap_content() ? tags.content_begin : tags.think_end))
      return ReasoningStart::kNever;
  }
  return std::nullopt;
}

ReasoningSplitter::ReasoningSplitter(ReasoningStart start, std::string_view also_end,
                                     const ReplyTags& tags)
    : state_(start == ReasoningStart::kNever ? State::kAnswer : State::kStart),
      has_reasoning_(start == ReasoningStart::kInside),
      also_end_(also_end),
      tags_(&tags) {}

std::string ReasoningSplitter::push(std::string_view text) {
  scanner_.push(text);
  return advance();
}

std::string ReasoningSplitter::finish() {
  scanner_.end();
  std::string answer = advance();
  reasoning_.flush();
  return answer;
}

std::string ReasoningSplitter::advance() {
  if (state_ == State::kStart) read_start();
  if (state_ == State::kReasoning) read_reasoning();
  if (state_ != State::kAnswer) return {};
  return std::exchange(leading_blanks_, {}).append(scanner_.read_until({}).text);
}

void ReasoningSplitter::read_start() {
  leading_blanks_ += scanner_.read_blanks();
  if (scanner_.rest().starts_with(tags_->think_begin)) {
    scanner_.skip(tags_->think_begin.size());
    leading_blanks_.clear();
    has_reasoning_ = true;
  } else if (!scanner_.ended() && tags_->think_begin.starts_with(scanner_.rest())) {
    return;
  }
  state_ = has_reasoning_ ? State::kReasoning : State::kAnswer;
  if (!has_reasoning_) return;
  reasoning_.mark();
  reasoning_.append(std::exchange(leading_blanks_, {}));
}

void ReasoningSplitter::read_reasoning() {
  const Scanner::Markers ends{tags_->think_end, also_end_, tags_->content_begin,
                              tags_->content_end};
  const auto [text, marker] = scanner_.peek_until(ends);
  reasoning_.append(marker.empty() && scanner_.ended() ? before_cut_tag(text, ends) : text);
  scanner_.skip(text.size() + (marker == tags_->think_end ? marker.size() : 0));
  if (marker.empty()) return;
  reasoning_.mark();
  state_ = State::kAnswer;
}

}  // namespace shoal
