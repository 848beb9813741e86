#include "server/generation/journal.h"

#include <bit>
#include <charconv>

#include "base/growing_claim.h"
#include "base/split.h"
#include "request/endpoints.h"

namespace shoal::api {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 40;
constexpr int64_t kBytesPerReplayedToken = 96;  // With a place for its scores.

std::array<int64_t, 5> counts_of(const Output& total) {
  return {total.cached_tokens, total.preemptions, total.drafts.steps, total.drafts.checked,
          total.drafts.kept};
}

// Of what two servers must agree on, or the second's events would not follow from the first's.
uint64_t digest_of(const Service& service, const PreparedRequest& request) {
  auto digest = static_cast<uint64_t>(service.options.stream_style);
  const auto add = [&](const auto& values) {
    for (const auto value : values) digest = mix_bits(digest + static_cast<uint32_t>(value));
    digest = mix_bits(digest);
  };
  const ReplyOptions& replies = service.options.replies;
  if (replies.tool_format != nullptr) add(std::string_view(replies.tool_format->name));
  if (replies.reasoning_format != nullptr) add(std::string_view(replies.reasoning_format->name));
  const PreparedPrompt* counted = nullptr;
  for (const SequenceRequest& sequence : request.sequences) {
    if (std::exchange(counted, sequence.prompt.get()) != sequence.prompt.get())
      add(sequence.prompt->tokens);
  }
  return digest;
}

// Each position is the number of its likeliest tokens, and then an id and a float's bits for the
// chosen token, those and the requested ones.
Json scores_json(std::span<const PositionScores> scores, int64_t per_position, LazyJson& out) {
  return out.list(scores.size(), 2 * per_position, [scores](size_t i) {
    Json numbers = Json::array({scores[i].top.size()});
    const auto add = [&](const TokenLogprob& scored) {
      numbers.push_back(scored.token);
      numbers.push_back(std::bit_cast<uint32_t>(scored.logprob));
    };
    add(scores[i].chosen);
    std::ranges::for_each(scores[i].top, add);
    std::ranges::for_each(scores[i].requested, add);
    return numbers;
  });
}

Error bad_journal(const std::string& flaw) {
  return invalid("the journal " + flaw,
                 "leave it to `shoal router`, and give all of its workers the same version");
}

int64_t number_up_to(const Json& value, int64_t most) {
  if (!value.is_number_unsigned() || std::cmp_greater(value.get<uint64_t>(), most))
    throw bad_journal(
        fmt::format("has {:.40} for a number from 0 to {}", http::to_text(value), most));
  return value.get<int64_t>();
}

const Json::array_t& list_at(const Json& record, const char* key) {
  return record.at(key).get_ref<const Json::array_t&>();
}

// A reply whose events do not repeat scores needs only their places, which name the tokens.
std::vector<PositionScores> blank_scores(std::span<const TokenId> tokens) {
  std::vector<PositionScores> scores(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) scores[i].chosen.token = tokens[i];
  return scores;
}

void settle_scores(const PreparedPrompt& prompt, bool are_repeated, Output& sent) {
  const std::optional<LogprobParams>& params = prompt.logprobs;
  const std::span tokens(prompt.tokens);
  const auto scored_tokens =
      params && params->prompt_start
          ? tokens.subspan(std::min<size_t>(*params->prompt_start + 1, tokens.size()))
          : tokens.first(0);
  if (params && !are_repeated) {
    sent.scores = blank_scores(sent.tokens);
    sent.prompt_scores = blank_scores(scored_tokens);
  }
  const auto is_too_long = [&](const PositionScores& position) {
    return std::ssize(position.top) + std::ssize(position.requested) >=
           prompt.scores_per_position();
  };
  if (sent.scores.size() != (params ? sent.tokens.size() : 0) ||
      sent.prompt_scores.size() > scored_tokens.size() ||
      std::ranges::any_of(sent.scores, is_too_long) ||
      std::ranges::any_of(sent.prompt_scores, is_too_long)) {
    throw bad_journal("has other log-probabilities than its request asks for");
  }
}

}  // namespace

JournalRequest::JournalRequest(const http::Request& request) : body(*request.body) {
  const std::string_view header = request.journal;
  const size_t separator = header.find(kJournalBytesKey);
  is_wanted = header.substr(0, separator) == kJournalVersion;
  if (separator == std::string_view::npos) return;
  if (!is_wanted) {
    throw bad_journal(fmt::format("has the version {:.20?}, and this server reads {}",
                                  header.substr(0, separator), kJournalVersion));
  }
  size_t bytes = 0;
  const char* digits = header.begin() + separator + kJournalBytesKey.size();
  if (std::from_chars(digits, header.end(), bytes).ptr != header.end() || bytes == 0 ||
      bytes > body.size()) {
    throw bad_journal(fmt::format("is not as long as {} says", http::kJournalHeader));
  }
  records = body.substr(0, bytes);
  body.remove_prefix(bytes);
}

JournalWriter::JournalWriter(const Service& service, const PreparedRequest& request,
                             const ReplyWriter& writer, LazyJson& out)
    : writer_(writer), recorded_(request.sequences.size()) {
  Json opening = Json::object();
  if (!request.resumption) {
    const Origin& origin = request.origin;
    opening = {{"salt", origin.ids.salt},    {"created", origin.created},
               {"model", origin.model_name}, {"response_id", origin.response_id},
               {"context", origin.context},  {"digest", digest_of(service, request)}};
    for (const SequenceRequest& sequence : request.sequences)
      opening["seeds"].push_back(sequence.request.sampling.seed);
  }
  out.append(kRecordMark);
  out.append_json(opening);
  out.append("\n\n");
}

void JournalWriter::record(const Choice& choice, LazyJson& out) {
  const Output& total = choice.total;
  const Recorded& before = recorded_[choice.index];
  const auto add = [&](std::string_view key, const auto& value) {
    out.append(key);
    out.append_value(value);
  };
  out.append(kRecordMark);
  add(R"({"c":)", choice.index);
  add(R"(,"t":)", std::span(total.tokens).subspan(before.tokens));
  if (const int64_t events = writer_.numbered_events()) add(R"(,"e":)", events);
  if (const Counts counts = counts_of(total); counts != before.counts)
    add(R"(,"counts":)", Json(counts));
  if (before.versions < choice.versions.size()) {
    Json spans = Json::array();
    for (const auto& [start, version] : std::span(choice.versions).subspan(before.versions))
      spans.push_back({start, version});
    add(R"(,"weights":)", spans);
  }
  if (!total.scores.empty() && writer_.repeats_scores()) {
    const int64_t each = choice.prompt->scores_per_position();
    add(R"(,"scores":)", scores_json(std::span(total.scores).subspan(before.tokens), each, out));
    if (!before.any) add(R"(,"prompt_scores":)", scores_json(total.prompt_scores, each, out));
  }
  if (total.finish)
    add(R"(,"end":)", total.finish->reason == Finish::Reason::kAborted ? "abort" : "own");
  out.append("}\n\n");
  pass_over(choice);
}

void JournalWriter::pass_over(const Choice& choice) {
  recorded_[choice.index] = {true, choice.total.tokens.size(), counts_of(choice.total),
                             choice.versions.size()};
}

Journal::Journal(const Service& service, std::string_view records)
    : service_(service), memory_(service.memory) {
  for (const auto part : std::views::split(records, '\n')) {
    const std::string_view line(part.begin(), part.end());
    if (line.empty()) continue;
    held_bytes_ += 2 * std::ssize(line);
    cover(memory_, held_bytes_ + http::parsed_bytes(line), "reading the journal");
    const Json record = http::parse_body(line, "a record of the journal");
    try {
      if (seeds_.empty()) {
        read_opening(record);
      } else if (record.contains("c")) {
        read_tokens(record);
      } else {
        read_note(record);
      }
    } catch (const Json::exception&) {
      throw bad_journal(fmt::format("has the malformed record {:.100?}", line));
    }
  }
  cover(memory_, held_bytes_, "reading the journal");
}

void Journal::read_opening(const Json& record) {
  record.at("salt").get_to(origin_.ids.salt);
  origin_.created = number_up_to(record.at("created"), kLargestCount);
  record.at("model").get_to(origin_.model_name);
  record.at("response_id").get_to(origin_.response_id);
  record.at("context").get_to(origin_.context);
  record.at("digest").get_to(digest_);
  record.at("seeds").get_to(seeds_);
  if (seeds_.empty()) throw bad_journal("has no seed");
}

void Journal::read_tokens(const Json& record) {
  const int64_t choice = number_up_to(record.at("c"), std::ssize(seeds_) - 1);
  Output& sent = sent_[choice];
  if (sent.finish) throw bad_journal("goes on after a choice's end");
  const Json::array_t& tokens = list_at(record, "t");
  for (const Json& token : tokens) sent.tokens.push_back(read_token(token));
  held_bytes_ += std::ssize(tokens) * kBytesPerReplayedToken;
  if (record.contains("e")) resumption_.events = number_up_to(record.at("e"), kLargestCount);
  if (record.contains("counts")) {
    const auto count = [&](size_t i) {
      return number_up_to(record.at("counts").at(i), kLargestCount);
    };
    sent.cached_tokens = count(0);
    sent.preemptions = count(1);
    sent.drafts = {count(2), count(3), count(4)};
  }
  for (const Json& span : record.value("weights", Json::array())) {
    std::vector<WeightSpan>& spans = versions_[choice];
    const int64_t start = number_up_to(span.at(0), spans.empty() ? 0 : std::ssize(sent.tokens));
    if (!spans.empty() && start <= spans.back().start)
      throw bad_journal("has weights' versions out of order");
    spans.push_back({start, span.at(1).get<std::string>()});
    held_bytes_ += sizeof(WeightSpan);
  }
  if (record.contains("scores")) read_scores(record.at("scores"), sent.scores);
  if (record.contains("prompt_scores")) read_scores(record.at("prompt_scores"), sent.prompt_scores);
  if (record.contains("end")) {
    sent.finish.emplace().reason =
        record.at("end") == "abort" ? Finish::Reason::kAborted : Finish::Reason::kLength;
  }
}

// The router's own, or the empty one with which a resumed stream opens.
void Journal::read_note(const Json& record) {
  resumption_.seconds = record.value("seconds", 0.0);
  all_aborted_ = record.value("abort_all", false);
  aborted_ = record.value("aborted", std::set<std::string>());
}

TokenId Journal::read_token(const Json& value) const {
  return static_cast<TokenId>(number_up_to(value, service_.options.vocab - 1));
}

void Journal::read_scores(const Json& positions, std::vector<PositionScores>& scores) const {
  for (const Json& numbers : positions.get_ref<const Json::array_t&>()) {
    const auto scored_at = [&](size_t i) {
      const auto bits = static_cast<uint32_t>(number_up_to(numbers.at(2 * i + 2), UINT32_MAX));
      return TokenLogprob{read_token(numbers.at(2 * i + 1)), std::bit_cast<float>(bits)};
    };
    const size_t top = number_up_to(numbers.at(0), RequestLimits::kTopLogprobs);
    PositionScores& position = scores.emplace_back();
    position.chosen = scored_at(0);
    for (size_t i = 1; i < numbers.size() / 2; ++i)
      (i <= top ? position.top : position.requested).push_back(scored_at(i));
  }
}

void Journal::resume(PreparedRequest& request, const ReplyWriter& writer) && {
  if (!request.stream || request.sequences.size() != seeds_.size())
    throw bad_journal("is of another request");
  // No client sees a prefill server's events, and the decode server checks its prompt.
  const bool answers = service_.options.role != DisaggregationRole::kSends;
  if (answers && digest_of(service_, request) != digest_) {
    throw invalid("this server reads the request otherwise than the one that began its reply",
                  "give all workers the same tokenizer, chat template, parsers and stream style");
  }
  request.resumption = resumption_;
  for (size_t i = 0; i < seeds_.size(); ++i) {
    SequenceRequest& sequence = request.sequences[i];
    sequence.request.sampling.seed = seeds_[i];
    sequence.is_aborted = all_aborted_ || aborted_.contains(sequence.id);
    if (!sent_.contains(i)) continue;
    sequence.sent_versions = std::move(versions_[i]);
    Output& sent = sequence.sent.emplace(std::move(sent_.at(i)));
    if (std::ssize(sent.tokens) > sequence.request.sampling.max_new_tokens)
      throw bad_journal("has more tokens than its request has room for");
    if (sent.cached_tokens > std::ssize(sequence.prompt->tokens))
      throw bad_journal("has more cached tokens than its prompt");
    settle_scores(*sequence.prompt, answers && writer.repeats_scores(), sent);
  }
}

}  // namespace shoal::api
