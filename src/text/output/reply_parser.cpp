#include "text/output/reply_parser.h"

#include <utility>

namespace shoal {

ReplyParser::ReplyParser(const ReplyFormat& format)
    : splitter_(format.reasoning, format.also_ends_reasoning) {
  if (format.calls != nullptr) {
    call_parser_ = format.calls->syntax == ToolFormat::Syntax::kTagged
                       ? make_tagged_call_parser(*format.calls, format.tools)
                       : make_json_call_parser(*format.calls, format.tools);
  }
  if (!format.lead.empty()) push(format.lead);
}

void ReplyParser::push(std::string_view text) { read_answer(splitter_.push(text)); }

void ReplyParser::finish() {
  scanner_.end();
  read_answer(splitter_.finish());
  answer_.content.flush();
}

void ReplyParser::read_answer(std::string_view text) {
  if (!splitter_.is_over()) return;
  if (!std::exchange(answer_began_, true) && splitter_.has_reasoning()) answer_.content.mark();
  if (!call_parser_) {
    answer_.content.append(text);
    answer_.content.flush();
    return;
  }
  scanner_.push(text);
  for (bool more = true; more;) {
    more = call_parser_->step(scanner_, answer_);
    content_before_.resize(calls().size(), content().size());
  }
}

}  // namespace shoal
