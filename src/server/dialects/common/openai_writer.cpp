#include "server/dialects/common/openai_writer.h"

#include "net/http/events.h"
#include "server/dialects/common/meta_info.h"
#include "server/dialects/common/request_fields.h"

namespace shoal::api {
namespace {

Json weights_metadata(const Choice& choice) {
  return {{"weight_version", choice.versions.back().version},
          {"weight_versions", weight_spans(choice)}};
}

}  // namespace

OpenAiWriter::OpenAiWriter(const Service& service, const Field& body, const Origin& origin,
                           const Names& names)
    : service_(service),
      names_(names),
      id_(read_label(body["rid"], names.id_prefix + origin.ids.get(ReplyIds::Of::kReply))),
      model_(read_label(body["model"], origin.model_name)),
      created_(origin.created),
      final_usage_(body["stream_options"]["include_usage"].flag(false)),
      running_usage_(body["stream_options"]["continuous_usage_stats"].flag(false)),
      output_ids_(body["return_token_ids"].flag(false)),
      prompt_ids_(output_ids_ || body["return_prompt_token_ids"].flag(false)) {}

std::string OpenAiWriter::token_text(TokenId token) const {
  return service_.tokenizer ? service_.tokenizer->decode({&token, 1}, false)
                            : fmt::format("token_id:{}", token);
}

Json OpenAiWriter::framed(Json index, Json own_keys) {
  Json framed{{"index", std::move(index)}};
  for (const auto& [key, value] : own_keys.items()) framed[key] = std::move(value);
  framed["finish_reason"] = nullptr;
  framed["matched_stop"] = nullptr;
  return framed;
}

void OpenAiWriter::add_finish(Json& entry, const Choice& choice) {
  const Finish& finish = choice.total.finish.value();
  entry["finish_reason"] = finish.reason == Finish::Reason::kLength           ? "length"
                           : finish.reason == Finish::Reason::kAborted        ? "abort"
                           : choice.parsed && choice.parsed->ends_with_call() ? "tool_calls"
                                                                              : "stop";
  entry["matched_stop"] = matched_stop(finish);
}

std::span<const TokenId> OpenAiWriter::take_unsent_ids(const Choice& choice) {
  const std::span tokens(choice.total.tokens);
  return tokens.subspan(std::exchange(sent_ids_[choice.index], tokens.size()));
}

void OpenAiWriter::add_token_ids(Json& keys, const Choice& choice, bool with_prompt) {
  if (prompt_ids_ && with_prompt) keys["prompt_token_ids"] = choice.prompt->tokens;
  if (output_ids_) keys[names_.token_ids] = take_unsent_ids(choice);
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
    Json entry = framed(choices[i].index, whole_choice(choices[i], out));
    add_finish(entry, choices[i]);
    add_token_ids(entry, choices[i], true);
    return entry;
  });
  Json reply = envelope(names_.whole, std::move(list), usage_json(choices));
  reply["metadata"] = weights_metadata(choices[0]);
  if (choices[0].prompt->experts_from) reply["sglext"] = extension(choices[0]);
  out.append_json(reply);
}

Json OpenAiWriter::extension(const Choice& choice) const {
  return {{"routed_experts", routed_experts(choice, service_.options)}};
}

Json OpenAiWriter::running_usage(const Choice& choice) const {
  return running_usage_ ? usage_json({&choice, 1}) : Json();
}

void OpenAiWriter::advance(Choice& choice, const Sent& sent, LazyJson& out) {
  is_first_event_ = sent.events == 0;
  is_first_chunk_ = true;
  send_news(choice, sent, out);
}

void OpenAiWriter::send_chunk(const Choice& choice, Json own_keys, bool with_finish,
                              LazyJson& out) {
  if (std::exchange(is_first_chunk_, false)) add_token_ids(own_keys, choice, is_first_event_);
  Json entry = framed(choice.index, std::move(own_keys));
  if (with_finish) add_finish(entry, choice);
  Json chunk = envelope(names_.chunk, Json::array({std::move(entry)}), running_usage(choice));
  if (with_finish) chunk["metadata"] = weights_metadata(choice);
  send(chunk, out);
}

void OpenAiWriter::send_delta(const Choice& choice, DeltaForm& form, const Delta& delta,
                              LazyJson& out) {
  // The stencil has the keys of a choice's later news, and of that only the first chunk.
  if (is_first_event_ || (output_ids_ && !is_first_chunk_))
    return send_chunk(choice, form.keys(delta.text, delta.scores, delta.call), false, out);
  if (form.stencil.empty()) {
    constexpr auto gap = http::Stencil::gap;
    Json keys = form.keys(gap(0), gap(1), gap(2));
    if (output_ids_) keys[names_.token_ids] = gap(3);
    const Json chunk =
        envelope(names_.chunk, Json::array({framed(gap(4), std::move(keys))}), gap(5));
    form.stencil = http::Stencil(http::event_of(to_text(chunk)));
  }
  is_first_chunk_ = false;
  form.stencil.write(out, delta.text, delta.scores, static_cast<int64_t>(delta.call),
                     output_ids_ ? take_unsent_ids(choice) : std::span<const TokenId>(),
                     choice.index, running_usage(choice));
}

void OpenAiWriter::finish(std::span<const Choice> choices, LazyJson& out) {
  if (choices[0].prompt->experts_from) {
    Json chunk = envelope(names_.chunk, Json::array(), nullptr);
    chunk["sglext"] = extension(choices[0]);
    send(chunk, out);
  }
  if (final_usage_) send(envelope(names_.chunk, Json::array(), usage_json(choices)), out);
  DataStreamWriter::finish(choices, out);
}

}  // namespace shoal::api
