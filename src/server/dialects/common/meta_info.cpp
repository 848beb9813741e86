#include "server/dialects/common/meta_info.h"

#include <openssl/evp.h>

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

Json weight_spans(const Choice& choice) {
  Json spans = Json::array();
  for (const auto& [start, version] : choice.versions) {
    if (!spans.empty()) spans.back()["end"] = start;
    spans.push_back({{"version", version}, {"start", start}, {"end", choice.total.tokens.size()}});
  }
  return spans;
}

Json routed_experts(const Choice& choice, const ServiceOptions& options) {
  constexpr size_t kPieceBytes = 3 << 20;  // OpenSSL counts in an int.
  const std::vector<int32_t>& experts = choice.total.experts;
  if (std::ssize(experts) != choice.routed_positions() * options.experts_per_token) return nullptr;
  const auto* bytes = reinterpret_cast<const unsigned char*>(experts.data());
  const size_t size = experts.size() * sizeof(int32_t);
  std::string text((size + 2) / 3 * 4, '\0');  // It also writes the terminator.
  for (size_t first = 0; first < size; first += kPieceBytes) {
    EVP_EncodeBlock(reinterpret_cast<unsigned char*>(&text[first / 3 * 4]), bytes + first,
                    static_cast<int>(std::min(kPieceBytes, size - first)));
  }
  return text;
}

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

size_t MetaInfo::prompt_positions(const Choice& choice) {
  const std::optional<int64_t>& start = choice.prompt->logprobs->prompt_start;
  const bool is_listed = start && *start < std::ssize(choice.prompt->tokens);
  return is_listed ? 1 + choice.total.prompt_scores.size() : 0;
}

Json MetaInfo::scores(const Choice& choice, Positions prompt, Positions output,
                      LazyJson& out) const {
  const LogprobParams& params = *choice.prompt->logprobs;
  std::span<const PositionScores> of_prompt;
  std::optional<TokenId> unscored;
  if (prompt.begin < prompt.end) {
    if (prompt.begin == 0) unscored = choice.prompt->tokens[*params.prompt_start];
    of_prompt = std::span(choice.total.prompt_scores)
                    .first(prompt.end - 1)
                    .subspan(unscored ? 0 : prompt.begin - 1);
  }
  Json lists;
  add_scores(lists, "input", of_prompt, params, unscored, out);
  // Routers put the prefill server's list in front of this one.
  if (choice.was_handed_over) lists["input_token_logprobs"] = Json::array();
  add_scores(lists, "output",
             std::span(choice.total.scores).first(output.end).subspan(output.begin), params, {},
             out);
  return lists;
}

Json MetaInfo::of(const Choice& choice, const Sent& skipped, LazyJson& out) const {
  const Output& total = choice.total;
  const std::vector<TokenId>& prompt = choice.prompt->tokens;
  Json meta{{"id", choice.id},
            {"finish_reason", finish_reason(total)},
            {"prompt_tokens", prompt.size()},
            {"completion_tokens", total.tokens.size()},
            {"cached_tokens", total.cached_tokens},
            {"weight_version", choice.versions.back().version},
            {"total_retractions", total.preemptions}};
  if (choice.prompt->logprobs) {
    Json lists = scores(choice, {0, skipped.events == 0 ? prompt_positions(choice) : 0},
                        {skipped.tokens, total.scores.size()}, out);
    for (const auto& [key, list] : lists.items()) meta[key] = std::move(list);
  }
  if (total.finish) {
    meta["e2e_latency"] = choice.seconds;
    meta["weight_versions"] = weight_spans(choice);
    if (choice.prompt->experts_from) meta["routed_experts"] = routed_experts(choice, options_);
  }
  if (total.finish && options_.has_host_tier) {
    const auto [host, disk] = total.tier_tokens;
    Json& details = meta["cached_tokens_details"];
    details = {{"device", total.cached_tokens - host - disk}, {"host", host}};
    if (options_.has_disk_tier) details["storage"] = disk;
  }
  if (total.finish && total.drafts.steps > 0) meta.update(speculation_report(total));
  return meta;
}

}  // namespace shoal::api
