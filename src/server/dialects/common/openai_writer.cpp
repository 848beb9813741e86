#include "server/dialects/common/openai_writer.h"

#include "server/dialects/common/meta_info.h"
#include "server/dialects/common/request_fields.h"

namespace shoal::api {

OpenAiWriter::OpenAiWriter(const Service& service, const Field& body, const Names& names)
    : service_(service),
      names_(names),
      id_(read_label(body["rid"], names.id_prefix + service.fresh_id())),
      model_(read_label(body["model"], service.options.model_name)),
      final_usage_(body["stream_options"]["include_usage"].flag(false)),
      running_usage_(body["stream_options"]["continuous_usage_stats"].flag(false)),
      output_ids_(body["return_token_ids"].flag(false)),
      prompt_ids_(output_ids_ || body["return_prompt_token_ids"].flag(false)) {}

std::string OpenAiWriter::token_text(TokenId token) const {
  return service_.tokenizer ? service_.tokenizer->decode({&token, 1}, false)
                            : fmt::format("token_id:{}", token);
}

Json OpenAiWriter::framed(const Choice& choice, Json own_keys, bool is_last) {
  Json framed{{"index", choice.index}};
  for (const auto& [key, value] : own_keys.items()) framed[key] = std::move(value);
  framed["finish_reason"] = nullptr;
  framed["matched_stop"] = nullptr;
  if (const auto& finish = choice.total.finish; finish && is_last) {
    framed["finish_reason"] = finish->reason == Finish::Reason::kLength          ? "length"
                              : finish->reason == Finish::Reason::kAborted       ? "abort"
                              : choice.parsed && choice.parsed->ends_with_call() ? "tool_calls"
                                                                                 : "stop";
    framed["matched_stop"] = matched_stop(*finish);
  }
  return framed;
}

void OpenAiWriter::add_token_ids(Json& keys, const Choice& choice, bool is_first) {
  if (prompt_ids_ && is_first) keys["prompt_token_ids"] = choice.prompt->tokens;
  if (!output_ids_) return;
  const std::span tokens(choice.total.tokens);
  keys[names_.token_ids] = tokens.subspan(std::exchange(sent_ids_[choice.index], tokens.size()));
}

Json OpenAiWriter::envelope(const char* object, Json choices, Json usage) const {
  return {{"id", id_},
          {"object", object},
          {"created", created_},
          {"model", model_},
          {"choices", std::move(choices)},
          {"usage", std::move(usage)}};
}

Json OpenAiWriter::usage_json(std::span<const Choice> choices) const {
  const Usage usage = usage_of(choices);
  return {{"prompt_tokens", usage.prompt},
          {"completion_tokens", usage.completion},
          {"total_tokens", usage.prompt + usage.completion},
          {"prompt_tokens_details",
           service_.options.report_cached_tokens ? Json{{"cached_tokens", usage.cached}} : Json()},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning}}},
          {"reasoning_tokens", usage.reasoning}};
}

void OpenAiWriter::whole(std::span<const Choice> choices, LazyJson& out) {
  Json list = out.list(choices.size(), weight_of(choices), [this, choices, &out](size_t i) {
    Json entry = framed(choices[i], whole_choice(choices[i], out), true);
    add_token_ids(entry, choices[i], true);
    return entry;
  });
  out.append_json(envelope(names_.whole, std::move(list), usage_json(choices)));
}

void OpenAiWriter::advance(Choice& choice, const Sent& sent, LazyJson& out) {
  std::vector<Json> chunks = chunk_choices(choice, sent, out);
  if (!chunks.empty()) add_token_ids(chunks[0], choice, sent.events == 0);
  for (Json& chunk : chunks) {
    const bool is_last = &chunk == &chunks.back();
    send(envelope(names_.chunk, Json::array({framed(choice, std::move(chunk), is_last)}),
                  running_usage_ ? usage_json({&choice, 1}) : Json()),
         out);
  }
}

void OpenAiWriter::finish(std::span<const Choice> choices, LazyJson& out) {
  if (final_usage_) send(envelope(names_.chunk, Json::array(), usage_json(choices)), out);
  DataStreamWriter::finish(choices, out);
}

}  // namespace shoal::api
