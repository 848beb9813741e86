#include "server/dialects/common/meta_info.h"

namespace shoal::api {
namespace {

// As in SGLang, the length counts the first token too, which no verifying step gave.
Json speculation_report(const Output& total) {
  const DraftCounts& drafts = total.drafts;
  return {{"spec_verify_ct", drafts.steps},
          {"spec_accept_length",
           static_cast<double>(total.tokens.size()) / static_cast<double>(drafts.steps)},
          {"spec_accept_rate", drafts.kept_share()},
          {"spec_num_correct_drafts", drafts.kept},
          {"spec_num_proposed_drafts", drafts.checked}};
}

}  // namespace

MetaInfo::MetaInfo(const Service& service, const Field& body)
    : options_(service.options),
      names_(body["return_text_in_logprobs"].flag(false) && service.tokenizer ? &*service.tokenizer
                                                                              : nullptr) {}

Json MetaInfo::finish_reason(const Output& output) const {
  if (!output.finish) return nullptr;
  const Finish& finish = *output.finish;
  if (finish.reason == Finish::Reason::kLength) {
    return {{"type", "length"},
            {"length", options_.role == DisaggregationRole::kSends ? 0 : output.tokens.size()}};
  }
  if (finish.reason == Finish::Reason::kAborted) {
    return {{"type", "abort"},
            {"message", finish.text},
            {"status_code", nullptr},
            {"err_type", nullptr}};
  }
  return {{"type", "stop"}, {"matched", matched_stop(finish)}};
}

Json MetaInfo::entry(TokenId token, Json logprob) const {
  Json text = names_ != nullptr ? Json(names_->decode({&token, 1}, false)) : Json();
  return Json::array({std::move(logprob), token, std::move(text)});
}

void MetaInfo::add_scores(Json& meta, const std::string& side,
                          std::span<const PositionScores> scores, const LogprobParams& params,
                          std::optional<TokenId> unscored, LazyJson& out) const {
  constexpr size_t kValuesPerEntry = 4;
  const size_t first = unscored ? 1 : 0;
  const size_t count = first + scores.size();
  meta[side + "_token_logprobs"] = out.list(count, kValuesPerEntry, [=, this](size_t i) {
    if (i < first) return entry(*unscored, nullptr);
    return entry(scores[i - first].chosen.token, scores[i - first].chosen.logprob);
  });
  const auto lists_of = [&](std::vector<TokenLogprob> PositionScores::* part, size_t length) {
    return out.list(count, kValuesPerEntry * length, [=, this](size_t i) {
      if (i < first) return Json();
      Json entries = Json::array();
      for (const auto& [token, logprob] : scores[i - first].*part)
        entries.push_back(entry(token, logprob));
      return entries;
    });
  };
  if (params.top > 0) meta[side + "_top_logprobs"] = lists_of(&PositionScores::top, params.top);
  if (!params.tokens.empty()) {
    meta[side + "_token_ids_logprobs"] = lists_of(&PositionScores::requested, params.tokens.size());
  }
}

Json MetaInfo::of(const Choice& choice, const Sent& skipped, LazyJson& out) const {
  const Output& total = choice.total;
  const std::vector<TokenId>& prompt = choice.prompt->tokens;
  Json meta{{"id", choice.id},
            {"finish_reason", finish_reason(total)},
            {"prompt_tokens", prompt.size()},
            {"completion_tokens", total.tokens.size()},
            {"cached_tokens", total.cached_tokens},
            {"weight_version", options_.weight_version},
            {"total_retractions", total.preemptions}};
  if (const auto& params = choice.prompt->logprobs) {
    const bool lists_prompt =
        skipped.events == 0 && params->prompt_start && *params->prompt_start < std::ssize(prompt);
    if (lists_prompt) {
      add_scores(meta, "input", total.prompt_scores, *params, prompt[*params->prompt_start], out);
    } else {
      add_scores(meta, "input", {}, *params, {}, out);
    }
    // Routers put the prefill server's list in front of this one.
    if (choice.was_handed_over) meta["input_token_logprobs"] = Json::array();
    add_scores(meta, "output", std::span(total.scores).subspan(skipped.tokens), *params, {}, out);
  }
  if (total.finish) meta["e2e_latency"] = choice.seconds;
  if (total.finish && total.drafts.steps > 0) meta.update(speculation_report(total));
  return meta;
}

}  // namespace shoal::api
