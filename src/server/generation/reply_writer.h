#pragma once

#include "net/http/lazy_json.h"
#include "server/generation/parsed_reply.h"

namespace shoal::api {

using http::LazyJson;

// What the choices of one prompt share.
struct PreparedPrompt {
  std::vector<TokenId> tokens;
  std::optional<std::string> text;  // If it came as text, and the dialect asked to keep that.
  std::optional<LogprobParams> logprobs;
  std::optional<int64_t> experts_from;  // See Request.
  TextOptions text_options;
  int64_t stream_interval = 1;        // Tokens an event.
  std::optional<ReplySyntax> syntax;  // Of a chat.

  int64_t scores_per_position() const {
    return logprobs ? 1 + logprobs->top + std::ssize(logprobs->tokens) : 0;
  }
};

// The weights that drew a choice's tokens, from this one to the next span's first.
struct WeightSpan {
  int64_t start = 0;
  std::string version;
};

// One sequence, and all of its output that the client is due so far.
struct Choice {
  int64_t index = 0;
  std::string id;
  std::shared_ptr<const PreparedPrompt> prompt;
  bool was_handed_over = false;  // By a prefill server.
  Output total;
  std::unique_ptr<ParsedReply> parsed;  // Of a chat.
  double seconds = 0;                   // Since the request came.
  std::vector<WeightSpan> versions;     // One or more, once it has an Output.

  // The last token has gone through no layer.
  int64_t routed_positions() const {
    return std::max<int64_t>(
        std::ssize(prompt->tokens) + std::ssize(total.tokens) - 1 - *prompt->experts_from, 0);
  }
};

// How much of a Choice's total earlier events carried.
struct Sent {
  int64_t events = 0;
  size_t tokens = 0;
  size_t text_bytes = 0;
};

// In tokens. A prompt counts once, however many choices share it.
struct Usage {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  int64_t reasoning = 0;
};
Usage usage_of(std::span<const Choice> choices);

// About how many numbers and strings the largest of them makes, for LazyJson::list.
size_t weight_of(std::span<const Choice> choices);

// A dialect's way of writing one request's results. No choice changes until `out` is empty again.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;
  virtual void whole(std::span<const Choice> choices, LazyJson& out) = 0;
  virtual http::Piece refusal(const Error& error) = 0;  // In place of that, or of a stream.

  // A stream is any number of the first, and then one of the others.
  virtual void advance(Choice& choice, const Sent& sent, LazyJson& out) = 0;
  virtual void finish(std::span<const Choice> choices, LazyJson& out) = 0;
  virtual void fail(const Error& error, LazyJson& out) = 0;

  // A resumed stream starts with one advance() over all that the client has of each choice, whose
  // events are dropped. These give what else the writer needs to go on from there.
  virtual bool repeats_scores() const { return false; }
  virtual int64_t numbered_events() const { return 0; }  // So far.
  virtual void number_from(int64_t /*events*/) {}
};

}  // namespace shoal::api
