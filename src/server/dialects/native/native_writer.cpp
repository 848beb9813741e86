#include "server/dialects/native/native_writer.h"

namespace shoal::api {

NativeWriter::NativeWriter(const Service& service, const Field& body, bool as_list)
    : options_(service.options),
      meta_info_(service, body),
      as_list_(as_list),
      with_prompt_ids_(body["return_prompt_token_ids"].flag(false)) {}

void NativeWriter::whole(std::span<const Choice> choices, LazyJson& out) {
  const auto result_at = [this, choices, &out](size_t i) { return result(choices[i], {}, 0, out); };
  out.append_json(as_list_ ? out.list(choices.size(), weight_of(choices), result_at)
                           : result_at(0));
}

void NativeWriter::advance(Choice& choice, const Sent& sent, LazyJson& out) {
  Json event = result(choice, options_.stream_style == StreamStyle::kIncremental ? sent : Sent{},
                      options_.stream_style == StreamStyle::kCumulative ? 0 : sent.tokens, out);
  if (as_list_) event["index"] = choice.index;
  send(event, out);
}

Json NativeWriter::result(const Choice& choice, const Sent& skipped, size_t skipped_ids,
                          LazyJson& out) const {
  const Output& total = choice.total;
  Json result{{"text", total.text.substr(skipped.text_bytes)},
              {"output_ids", std::span(total.tokens).subspan(skipped_ids)},
              {"meta_info", meta_info_.of(choice, skipped, out)}};
  if (with_prompt_ids_) result["prompt_token_ids"] = choice.prompt->tokens;
  return result;
}

}  // namespace shoal::api
