#include "server/dialects/native/native_stream.h"

#include "net/http/events.h"

namespace shoal::api {
namespace {

enum NativeGap : uint8_t { kText, kIds, kTokens, kCached, kVersion, kRetractions, kFirstList };

constexpr size_t kScoresPerTurn = 1 << 13;

void append_between(char open, std::string_view text, char close, LazyJson& out) {
  out.append({&open, 1});
  out.append_lasting(text);
  out.append({&close, 1});
}

}  // namespace

NativeStream::NativeStream(Json event, StreamStyle style, const MetaInfo& meta_info)
    : style_(style), meta_info_(meta_info) {
  using http::Stencil;
  event["text"] = Stencil::gap(kText);
  event["output_ids"] = Stencil::gap(kIds);
  Json& meta = event["meta_info"];
  meta["completion_tokens"] = Stencil::gap(kTokens);
  meta["cached_tokens"] = Stencil::gap(kCached);
  meta["weight_version"] = Stencil::gap(kVersion);
  meta["total_retractions"] = Stencil::gap(kRetractions);
  for (Json& value : meta) {
    if (!value.is_array()) continue;
    value = Stencil::gap(kFirstList + lists_.size());
    lists_.emplace_back();
  }
  const std::string text = http::event_of(to_text(event));
  stencil_ = Stencil(text);
  stencil_bytes_ = text.size();
}

bool NativeStream::catch_up(const Choice& choice) {
  if (style_ == StreamStyle::kIncremental) return true;
  const Output& total = choice.total;
  http::append_escaped(text_, std::string_view(total.text).substr(kept_.text_bytes));
  for (size_t i = kept_.tokens; style_ == StreamStyle::kCumulative && i < total.tokens.size();
       ++i) {
    const fmt::format_int digits(total.tokens[i]);
    ids_.append(i > 0 ? "," : "").append(digits.data(), digits.size());
  }
  kept_ = {0, total.tokens.size(), total.text.size()};
  return lists_.empty() || catch_up_scores(choice);
}

bool NativeStream::catch_up_scores(const Choice& choice) {
  const size_t most = 1 + kScoresPerTurn / choice.prompt->scores_per_position();
  const auto next = [&](size_t& done, size_t all) {
    const size_t begin = std::exchange(done, std::min(all, done + most));
    return MetaInfo::Positions{begin, done};
  };
  const size_t prompt = MetaInfo::prompt_positions(choice);
  const size_t output = choice.total.scores.size();
  LazyJson scratch;
  const Json lists = meta_info_.scores(choice, next(prompt_positions_, prompt),
                                       next(output_positions_, output), scratch);
  auto kept = lists_.begin();
  for (const Json& list : lists) {
    std::string& all = *kept++;
    if (list.is_array() && list.empty()) continue;
    std::string more;
    scratch.append_json(list);
    scratch.take(more, SIZE_MAX);
    all.append(all.empty() ? "" : ",").append(more, 1, more.size() - 2);
  }
  return prompt_positions_ == prompt && output_positions_ == output;
}

void NativeStream::write(const Choice& choice, const Sent& sent, LazyJson& out) const {
  const Output& total = choice.total;
  const bool repeats = style_ != StreamStyle::kIncremental;
  const Json new_lists =
      repeats || lists_.empty()
          ? Json()
          : meta_info_.scores(choice, {}, {sent.tokens, total.scores.size()}, out);
  auto new_list = new_lists.begin();
  stencil_.write_with(out, [&](size_t gap) {
    switch (gap) {
      case kText:
        return repeats ? append_between('"', text_, '"', out)
                       : out.append_value(std::string_view(total.text).substr(sent.text_bytes));
      case kIds:
        return style_ == StreamStyle::kCumulative
                   ? append_between('[', ids_, ']', out)
                   : out.append_value(std::span(total.tokens).subspan(sent.tokens));
      case kTokens:
        return out.append_value(std::ssize(total.tokens));
      case kCached:
        return out.append_value(total.cached_tokens);
      case kVersion:
        return out.append_value(std::string_view(choice.versions.back().version));
      case kRetractions:
        return out.append_value(total.preemptions);
      default:
        return repeats ? append_between('[', lists_[gap - kFirstList], ']', out)
                       : out.append_json(*new_list++);
    }
  });
}

int64_t NativeStream::held_bytes() const {
  size_t bytes = stencil_bytes_ + text_.capacity() + ids_.capacity();
  for (const std::string& list : lists_) bytes += list.capacity();
  return static_cast<int64_t>(bytes);
}

}  // namespace shoal::api
