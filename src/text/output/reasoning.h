#pragma once

#include "text/output/formats.h"
#include "text/output/scanner.h"
#include "text/output/trimmed_text.h"

namespace shoal {

// How a reply to a prompt that ends with `prompt_tail` starts, if the prompt decides it.
std::optional<ReasoningStart> reasoning_start_after(std::string_view prompt_tail);

// Takes the reasoning off the front of a reply. Later tags are ordinary text.
class ReasoningSplitter {
 public:
  ReasoningSplitter(ReasoningStart start, std::string_view also_end, const ReplyTags& tags);

  // Each returns what it adds to the answer.
  std::string push(std::string_view text);
  std::string finish();

  const std::string& reasoning() const { return reasoning_.text(); }
  bool has_reasoning() const { return has_reasoning_; }  // Even if it is empty.
  bool is_over() const { return state_ == State::kAnswer; }

 private:
  enum class State { kStart, kReasoning, kAnswer };

  std::string advance();
  void read_start();
  void read_reasoning();

  State state_;
  bool has_reasoning_;
  std::string_view also_end_;
  const ReplyTags* tags_;
  Scanner scanner_;
  std::string leading_blanks_;
  TrimmedText reasoning_;
};

}  // namespace shoal
