#include "server/dialects/openai_chat/chat_writer.h"

namespace shoal::api {
namespace {

Json call_entry(const CallStart& call, const std::string& arguments) {
  return {{"id", call.id},
          {"index", call.index},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", arguments}}}};
}

Json delta_of(const ReasoningDelta& event) { return {{"reasoning_content", event.text}}; }
Json delta_of(const TextDelta& event) { return {{"content", event.text}}; }
Json delta_of(const CallStart& event) {
  return {{"tool_calls", Json::array({call_entry(event, "")})}};
}
Json delta_of(const ArgumentsDelta& event) {
  const Json call{{"index", event.index}, {"function", {{"arguments", event.text}}}};
  return {{"tool_calls", Json::array({call})}};
}

}  // namespace

ChatWriter::ChatWriter(const Service& service, const Field& body)
    : OpenAiWriter(
          service, body,
          {"chat.completion", "chat.completion.chunk", "chatcmpl-", "response_token_ids"}) {
  const Field wanted = body["return_meta_info"];
  if (!wanted.flag(false)) return;
  if (body["stream"].flag(false)) throw wanted.error("needs a whole reply; leave out stream");
  meta_info_.emplace(service, body);
}

Json ChatWriter::whole_choice(const Choice& choice, LazyJson& out) {
  const ReplyParser& reply = choice.parsed->parts();
  Json calls;
  for (const ToolCall& call : reply.calls()) {
    const size_t index = calls.size();
    calls.push_back(
        call_entry({index, choice.parsed->new_call_id(index), call.name}, call.arguments));
  }
  const bool only_calls = reply.content().empty() && !calls.empty();
  Json keys{{"message",
             {{"role", "assistant"},
              {"content", only_calls ? Json() : Json(reply.content())},
              {"reasoning_content", reply.reasoning().empty() ? Json() : Json(reply.reasoning())},
              {"tool_calls", std::move(calls)}}},
            {"logprobs", logprobs(choice, {}, out)}};
  if (meta_info_) keys["meta_info"] = meta_info_->of(choice, {}, out);
  return keys;
}

std::vector<Json> ChatWriter::chunk_choices(Choice& choice, const Sent& sent, LazyJson& out) {
  std::vector<Json> chunks;
  const auto add = [&](Json delta, Json scores) {
    delta.emplace("reasoning_content", nullptr);  // Clients read it without asking if it is there.
    chunks.push_back({{"delta", std::move(delta)}, {"logprobs", std::move(scores)}});
  };
  const Output& total = choice.total;
  if (sent.events == 0) add({{"role", "assistant"}, {"content", ""}}, nullptr);
  std::vector<Json> deltas;
  for (const ReplyEvent& event : choice.parsed->take_events()) {
    deltas.push_back(std::visit([](const auto& each) { return delta_of(each); }, event));
  }
  if (deltas.empty() && total.scores.size() > sent.tokens) deltas.push_back({{"content", ""}});
  for (Json& delta : deltas) {
    Json scores = &delta == deltas.data() ? logprobs(choice, sent, out) : Json();
    add(std::move(delta), std::move(scores));
  }
  if (total.finish) add(Json::object(), nullptr);
  return chunks;
}

Json ChatWriter::logprob_entry(const TokenLogprob& scored) const {
  const std::string_view bytes = service().tokenizer->token_bytes(scored.token);
  return {{"token", token_text(scored.token)},
          {"logprob", scored.logprob},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json ChatWriter::logprobs(const Choice& choice, const Sent& sent, LazyJson& out) const {
  constexpr size_t kValuesPerEntry = 8;
  if (!choice.prompt->logprobs) return nullptr;
  const auto positions = std::span(choice.total.scores).subspan(sent.tokens);
  const auto entry_at = [this, positions](size_t i) {
    Json entry = logprob_entry(positions[i].chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& scored : positions[i].top) top.push_back(logprob_entry(scored));
    return entry;
  };
  const size_t weight = kValuesPerEntry * choice.prompt->scores_per_position();
  return {{"content", out.list(positions.size(), weight, entry_at)}};
}

}  // namespace shoal::api
