#include "server/dialects/native/text_routes.h"

#include <fmt/ranges.h>

#include "server/dialects/common/request_fields.h"
#include "server/dialects/common/tool_fields.h"
#include "server/generation/tool_use.h"

namespace shoal::api {
namespace {

// The one that `field` names, or else the server's.
template <class Format>
const Format* chosen_format(const Field& field, const Format* (*find)(std::string_view),
                            const Format* usual, const std::vector<std::string_view>& names) {
  const Format* format = field || usual == nullptr ? find(field.text()) : usual;
  if (format == nullptr) throw field.must_be(fmt::format("one of {}", fmt::join(names, ", ")));
  return format;
}

ReplyParser parse(const Field& text, const ReplyFormat& format) {
  ReplyParser parser(format);
  parser.push(text.text());
  parser.finish();
  return parser;
}

// Holds memory for its bytes until the client has them.
class ChargedReply final : public http::Reply {
 public:
  ChargedReply(const Json& value, MemoryClaim memory)
      : piece_(json_piece(value)), memory_(std::move(memory)) {
    memory_.resize(static_cast<int64_t>(piece_.bytes.capacity()), "the reply");
  }
  std::optional<http::Piece> next() override { return std::move(piece_); }

 private:
  http::Piece piece_;
  MemoryClaim memory_;
};

class TokenLists final : public http::Reply {
 public:
  TokenLists(const Service& service, const Field& body, MemoryClaim memory)
      : memory_(std::move(memory)) {
    const Field prompt = body["prompt"];
    const Tokenizer& tokenizer = service.tokenizer_for(prompt.name());
    const bool add_special_tokens = body["add_special_tokens"].flag(true);
    const int64_t parsed = memory_.bytes();
    int64_t held = 0;
    EncodeLimits limits;
    limits.will_use = [&](int64_t bytes) {
      memory_.resize(parsed + held + bytes, "tokenising the text");
    };
    Json counts = Json::array();
    size_t longest = 0;
    for (const Field& text : split_prompts(prompt)) {
      lists_.push_back(tokenizer.encode(MarkedText(text.text()), add_special_tokens, limits));
      counts.push_back(lists_.back().size());
      longest = std::max(longest, lists_.back().size());
      held += static_cast<int64_t>(lists_.back().capacity() * sizeof(TokenId));
    }
    memory_.resize(held, "the reply");
    const auto list_at = [this](size_t list) {
      return out_.list(lists_[list].size(), 1, [this, list](size_t i) { return lists_[list][i]; });
    };
    out_.append_json(
        {{"tokens", is_batch(prompt) ? out_.list(lists_.size(), longest, list_at) : list_at(0)},
         {"count", is_batch(prompt) ? counts : counts[0]},
         {"max_model_len", service.options.context_length}});
  }

  std::optional<http::Piece> next() override { return out_.take_piece(); }

 private:
  MemoryClaim memory_;
  std::vector<std::vector<TokenId>> lists_;
  LazyJson out_;
};

}  // namespace

std::unique_ptr<http::Reply> tokenize(const Service& service, const Field& body,
                                      MemoryClaim memory) {
  return std::make_unique<TokenLists>(service, body, std::move(memory));
}

std::unique_ptr<http::Reply> detokenize(const Service& service, const Field& body,
                                        MemoryClaim memory) {
  constexpr int64_t kBytesPerByte = 8;  // The text, and JSON that may spell a byte with six.
  const Field tokens = body["tokens"];
  const Tokenizer& tokenizer = service.tokenizer_for(tokens.name());
  const bool skip_special_tokens = body["skip_special_tokens"].flag(true);
  Json texts = Json::array();
  for (const Field& list : split_prompts(tokens)) {
    const std::vector<TokenId> ids = read_token_ids(service, list, std::ssize(list.json()));
    int64_t bytes = 0;
    for (const TokenId id : ids) bytes += std::ssize(tokenizer.token_bytes(id));
    memory.resize(memory.bytes() + kBytesPerByte * bytes, "the text");
    texts.push_back(tokenizer.decode(ids, skip_special_tokens));
  }
  return std::make_unique<ChargedReply>(
      Json{{"text", is_batch(tokens) ? std::move(texts) : std::move(texts[0])}}, std::move(memory));
}

std::unique_ptr<http::Reply> parse_function_call(const Service& service, const Field& body,
                                                 MemoryClaim memory) {
  const std::vector<Tool> tools = read_tools(body["tools"]).first;
  ReplyFormat format;
  format.calls = chosen_format(body["tool_call_parser"], find_tool_format,
                               service.options.replies.tool_format, tool_format_names());
  format.tags = format.calls->reply_tags;
  format.tools = signatures_of(tools);
  const ReplyParser reply = parse(body["text"], format);
  Json calls = Json::array();
  for (const ToolCall& call : reply.calls()) {
    const auto tool = std::ranges::find(tools, call.name, &Tool::name);
    calls.push_back({{"tool_index", tool == tools.end() ? -1 : tool - tools.begin()},
                     {"name", call.name},
                     {"parameters", call.arguments}});
  }
  return std::make_unique<ChargedReply>(
      Json{{"normal_text", reply.content()}, {"calls", std::move(calls)}}, std::move(memory));
}

std::unique_ptr<http::Reply> separate_reasoning(const Service& service, const Field& body,
                                                MemoryClaim memory) {
  const ReasoningFormat* format =
      chosen_format(body["reasoning_parser"], find_reasoning_format,
                    service.options.replies.reasoning_format, reasoning_format_names());
  ReplyFormat parts{format->start, format->also_end};
  parts.tags = format->tags;
  if (format->stays_in_content) {
    parts.reasoning = ReasoningStart::kNever;
    parts.lead = kThinkOpen;
  }
  const ReplyParser reply = parse(body["text"], parts);
  return std::make_unique<ChargedReply>(
      Json{{"reasoning_text", reply.reasoning()}, {"text", reply.content()}}, std::move(memory));
}

}  // namespace shoal::api
