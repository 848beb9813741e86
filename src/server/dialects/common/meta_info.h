#pragma once

#include "server/dialects/common/dialect.h"

namespace shoal::api {

// A stop's token id or text. Null for any other finish.
inline Json matched_stop(const Finish& finish) {
  if (finish.reason == Finish::Reason::kStopToken) return finish.token;
  if (finish.reason == Finish::Reason::kStopText) return finish.text;
  return nullptr;
}

// `weight_versions`: which weights drew each run of a choice's tokens.
Json weight_spans(const Choice& choice);
// `routed_experts`, for a choice that asked: its int32s in base64. Null if it ended before they
// were all computed.
Json routed_experts(const Choice& choice, const ServiceOptions& options);

// Writes SGLang's `meta_info`: a choice's counts, finish and log-probabilities.
class MetaInfo {
 public:
  struct Positions {
    size_t begin = 0;
    size_t end = 0;
  };

  MetaInfo(const Service& service, const Field& body);

  Json of(const Choice& choice, const Sent& skipped, LazyJson& out) const;
  // Only its lists of log-probabilities, for these positions. The choice must have asked for them.
  Json scores(const Choice& choice, Positions prompt, Positions output, LazyJson& out) const;
  // How many of the prompt's are listed. The first of them has no scores.
  static size_t prompt_positions(const Choice& choice);

 private:
  Json finish_reason(const Output& output) const;
  // `unscored` is a first token that has no position before it in the range asked for.
  void add_scores(Json& meta, const std::string& side, std::span<const PositionScores> scores,
                  const LogprobParams& params, std::optional<TokenId> unscored,
                  LazyJson& out) const;
  Json entry(TokenId token, Json logprob) const;

  const ServiceOptions& options_;
  const Tokenizer* names_;  // Gives the text of tokens in log-probabilities, if that was asked for.
};

}  // namespace shoal::api
