#pragma once

#include "text/output/call_parser.h"
#include "text/output/reasoning.h"
#include "text/output/xtml.h"

namespace shoal {

struct ReplyFormat {
  ReasoningStart reasoning = ReasoningStart::kNever;
  std::string_view also_ends_reasoning;
  const ToolFormat* calls = nullptr;  // Null: calls are left in the content.
  std::shared_ptr<const std::vector<ToolSignature>> tools =
      std::make_shared<std::vector<ToolSignature>>();
  std::string_view lead;  // The end of the prompt, to be read as the start of the reply.
  const ReplyTags* tags = &kThinkTags;
};

// Splits a reply into reasoning, content and tool calls, in time linear in its length.
//
// The three only grow, so a stream sends what is new in them. However the text is cut, they end up
// the same. Any text is accepted.
class ReplyParser {
 public:
  explicit ReplyParser(const ReplyFormat& format);

  void push(std::string_view text);
  void finish();

  const std::string& reasoning() const { return splitter_.reasoning(); }
  bool reasoning_is_over() const { return splitter_.is_over(); }
  const std::string& content() const { return answer_.content.text(); }
  const std::vector<ToolCall>& calls() const { return answer_.calls; }
  size_t content_before(size_t call) const { return content_before_[call]; }  // In bytes.

 private:
  void read_answer(std::string_view text);

  ReasoningSplitter splitter_;
  std::optional<ContentUnwrapper> unwrapper_;
  bool answer_began_ = false;
  Scanner scanner_;
  std::unique_ptr<CallParser> call_parser_;
  Answer answer_;
  std::vector<size_t> content_before_;
};

}  // namespace shoal
