#include "text/output/reply_parser.h"

#include <utility>

namespace shoal {
namespace {

std::unique_ptr<CallParser> make_call_parser(const ReplyFormat& format) {
  if (format.calls == nullptr) return nullptr;
  const ToolFormat& calls = *format.calls;
  if (calls.syntax == ToolFormat::Syntax::kXtml) return make_xtml_call_parser(calls, format.tools);
  if (calls.syntax == ToolFormat::Syntax::kTagged)
    return make_tagged_call_parser(calls, format.tools);
  return make_json_call_parser(calls, format.tools);
}

}  // namespace

ReplyParser::ReplyParser(const ReplyFormat& format)
    : splitter_(format.reasoning, format.also_ends_reasoning, *format.tags),
      call_parser_(make_call_parser(format)) {
  if (format.tags->wrap_content())
    unwrapper_.emplace(*format.tags, format.calls != nullptr ? format.calls->block_begin : "");
  if (!format.lead.empty()) push(format.lead);
}

void ReplyParser::push(std::string_view text) {
  const std::string answer = splitter_.push(text);
  read_answer(unwrapper_ ? unwrapper_->push(answer) : answer);
}

void ReplyParser::finish() {
  std::string answer = splitter_.finish();
  if (unwrapper_) {
    answer = unwrapper_->push(answer);
    answer += unwrapper_->finish();
  }
  scanner_.end();
  read_answer(answer);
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
