#include "runtime/runner/staged_step.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "compute/ops/recurrent_ops.h"

namespace shoal {
namespace {

template <class T>
void append(const View<T, 1>& array, int64_t& used, const std::type_identity_t<T>& value) {
  SHOAL_CHECK(used < array.shape[0], "a step overflows an array of {}", array.shape[0]);
  array[used++] = value;
}

int32_t narrow(int64_t count) { return static_cast<int32_t>(count); }

// Gives their end. GCC would make std::fill_n a loop of single stores.
PageId* fill_reserved(PageId* pages, int64_t count) {
  static_assert(kReservedPage == PageId{0});
  std::memset(pages, 0, count * sizeof(PageId));
  return pages + count;
}

const LogprobParams* logprobs_of(const StepRow& row) {
  return row.request->logprobs ? &*row.request->logprobs : nullptr;
}

}  // namespace

StepToken step_token(const StepRow& row, TokenRef token, int64_t position, int64_t page_size) {
  const int64_t listed = position - row.kept_pages * page_size;
  return {token, narrow(position), slot_of(row.pages.data(), page_size, listed),
          row.window_pages.empty() ? 0 : slot_of(row.window_pages.data(), page_size, listed),
          row.request->adapter};
}

StagedStep::StagedStep(StepPlan plan, Bucket bucket, RunCuts cuts, const StepLimits& limits,
                       PageTables& page_tables, const StepArrays& host, const StepArrays& device)
    : plan_(std::move(plan)),
      bucket_(bucket),
      cuts_(std::move(cuts)),
      limits_(limits),
      host_(host),
      device_(device) {
  for (const StepRow& row : plan_.rows) add_row(row, page_tables.update(row));
  while (tokens_ < std::max<int64_t>(bucket.rows, 1)) add_padding_row();
  if (tokens_ < 2 * cuts_.half) {
    add_sequence({.tokens = 1});
    append(host_.tokens, tokens_, {});
  }
  widen_run();
  if (cuts_.borrows) renumber_pages();

  int64_t token_row = 0;
  for (const StepRow& row : plan_.rows) {
    const TokenId* target = row.request->prompt.data() + row.first_scored;
    const int64_t first = token_row + row.first_scored - 1 - row.first_position;
    for (int64_t i = 0; i < row.scored; ++i) {
      add_logit_row(first + i, logprobs_of(row), TokenRef::known(target[i]));
    }
    token_row += row.token_rows();
  }
}

void StagedStep::add_row(const StepRow& row, std::span<const PageId> page_table) {
  const int64_t pages = ceil_div(row.reach(), limits_.page_size);
  SHOAL_CHECK(row.reach() <= limits_.context_length && pages <= row.page_count() &&
                  row.kept_pages <= row.first_position / limits_.page_size &&
                  row.request_index < limits_.requests && pages_ + pages <= host_.pages.shape[0],
              "a row with request index {} has {} tokens in {} pages", row.request_index,
              row.reach(), row.page_count());
  const int64_t first_page = std::exchange(pages_, pages_ + pages);
  std::copy_n(page_table.begin(), pages, host_.pages.data + first_page);
  if (limits_.window_tokens > 0) add_window_pages(row, {first_page, pages});
  if (limits_.recurrent) add_saves(row, {first_page, pages});

  StateSpan state = row.state;
  const int64_t length = row.first_position + row.token_rows();
  for (int64_t position = row.first_position; position < length;) {
    const int64_t most = is_long(std::ssize(row.tokens)) ? length : limits_.absorbed_tokens;
    const int64_t end = std::min(length, position + std::min(most, cut_after(tokens_) - tokens_));
    state.to = std::clamp(narrow(end / kStateBlock * kStateBlock), state.from, row.state.to);
    add_sequence({.tokens = narrow(end - position),
                  .length = narrow(end),
                  .first_page = first_page,
                  .state = state});
    state = {.slot = state.slot, .from = state.to};
    for (; position < end; ++position) {
      const TokenRef token = position < row.length()
                                 ? row.tokens[position - row.first_position]
                                 : TokenRef::known(row.drafts[position - row.length()]);
      append(host_.tokens, tokens_, step_token(row, token, position, limits_.page_size));
    }
  }
  if (row.samples) add_sampling_rows(row, first_page);
}

void StagedStep::add_window_pages(const StepRow& row, Range pages) {
  const int64_t listed = pages.count - row.kept_pages;
  const int64_t first_read =
      first_window_page(row.first_position, limits_.window_tokens, limits_.page_size) -
      row.kept_pages;
  const PageId* window = row.window_pages.data();
  SHOAL_CHECK(first_read >= 0 && listed <= std::ssize(row.window_pages) &&
                  std::count(window + first_read, window + listed, kReservedPage) == 0,
              "a row from position {} to {} lacks a window page", row.first_position, row.reach());
  std::copy_n(window, listed, fill_reserved(&host_.window_pages[pages.first], row.kept_pages));
}

void StagedStep::add_saves(const StepRow& row, Range pages) {
  const StateSpan& span = row.state;
  const int64_t end = row.first_position + row.token_rows();
  const int64_t logged = row.first_position - span.from;
  SHOAL_CHECK(span.from >= 0 && span.from <= span.to && span.to <= row.length() &&
                  span.from % kStateBlock == 0 && span.to % kStateBlock == 0 && logged >= 0 &&
                  logged <= (span.checkpoint == kReservedPage ? kLoggedPositions : 0) &&
                  end - span.to <= kLoggedPositions,
              "a row from position {} to {} settles its state from {} to {}", row.first_position,
              end, span.from, span.to);
  fill_reserved(&host_.checkpoints[pages.first], pages.count);
  for (const StepRow::Save& save : row.saves) {
    SHOAL_CHECK(
        save.page >= row.first_position / limits_.page_size && save.page < end / limits_.page_size,
        "a row from position {} to {} does not end page {}", row.first_position, end, save.page);
    host_.checkpoints[pages.first + save.page] = save.checkpoint;
  }
}

void StagedStep::add_padding_row() {
  add_sequence({.tokens = 1});
  append(host_.tokens, tokens_, {});
  append(host_.sampling, sampling_rows_, {});
  add_logit_row(tokens_ - 1, nullptr, {});
}

// Gives the attention call the same arguments however the tokens fall into sequences.
void StagedStep::widen_run() {
  if (!bucket_.verifies) return;
  AttentionRun& run = runs_[runs_[1].empty() ? 0 : 1].back();
  for (int64_t& count = run.sequences.rows.shape[0]; count < run.tokens; ++count) {
    append(host_.sequences, sequences_, {.first_token = narrow(run.tokens)});
  }
  run.sequences.max_tokens = limits_.draft_tokens;
}

int64_t StagedStep::cut_after(int64_t token_row) const {
  if (token_row < cuts_.half) return cuts_.half;
  const auto next = std::ranges::upper_bound(cuts_.rows, token_row);
  return next == cuts_.rows.end() ? INT64_MAX : *next;
}

// Those that hold earlier steps' entries come first, since only they must be lent.
void StagedStep::renumber_pages() {
  SHOAL_CHECK(pages_ <= host_.borrowed_pages.shape[0], "a step borrows {} pages", pages_);
  std::unordered_map<PageId, PageId> numbers{{kReservedPage, kReservedPage}};
  const auto number_of = [&](PageId page) {
    return numbers.try_emplace(page, PageId{narrow(std::ssize(numbers))}).first->second;
  };
  const PageId* pages = host_.pages.data;
  for (const StepRow& row : plan_.rows) {
    for (const PageId page : std::span(pages, ceil_div(row.first_position, limits_.page_size)))
      host_.lent_pages[static_cast<int64_t>(number_of(page)) - 1] = static_cast<int32_t>(page);
    pages += ceil_div(row.reach(), limits_.page_size);
  }
  borrowing_.lent_pages = device_.lent_pages.rows(0, std::ssize(numbers) - 1);
  std::transform(host_.pages.data, host_.pages.data + pages_, host_.borrowed_pages.data, number_of);
  for (int64_t row = 0; row < tokens_; ++row) {
    StepToken& token = host_.borrowed_tokens[row] = host_.tokens[row];
    const PageId page = number_of(PageId{narrow(token.slot / limits_.page_size)});
    token.slot = slot_of(&page, limits_.page_size, token.slot % limits_.page_size);
  }
  borrowed_runs_ = runs_[0];
  for (AttentionRun& run : borrowed_runs_) run.sequences.pages = device_.borrowed_pages;
  borrowing_.tokens = device_.borrowed_tokens.rows(0, tokens_);
  borrowing_.runs = borrowed_runs_;
}

// Comes before the sequence's tokens are added.
void StagedStep::add_sequence(Sequence sequence) {
  const bool in_second = cuts_.half > 0 && tokens_ >= cuts_.half;
  std::vector<AttentionRun>& runs = runs_[in_second ? 1 : 0];
  if (in_second && runs.empty()) widen_run();
  const bool has_own_run = is_long(sequence.tokens);
  if (has_own_run || runs.empty() || runs.back().long_length > 0 ||
      runs.back().tokens + sequence.tokens > limits_.absorbed_tokens ||
      std::ranges::binary_search(cuts_.rows, tokens_)) {
    const auto holds_it = [&](Range own) { return own.holds(tokens_); };
    runs.push_back({.first_token = tokens_ - (in_second ? cuts_.half : 0),
                    .sequences = {device_.sequences.rows(sequences_, 0), device_.pages, 1,
                                  device_.window_pages, device_.checkpoints, limits_.page_size},
                    .long_length = has_own_run ? sequence.length : 0,
                    .long_first_page = has_own_run ? sequence.first_page : 0,
                    .is_own = cuts_.own.empty() || std::ranges::any_of(cuts_.own, holds_it)});
  }
  AttentionRun& run = runs.back();
  sequence.first_token = narrow(run.tokens);
  run.tokens += sequence.tokens;
  run.sequences.rows.shape[0] += 1;
  run.sequences.max_tokens = std::max<int64_t>(run.sequences.max_tokens, sequence.tokens);
  append(host_.sequences, sequences_, sequence);
}

void StagedStep::add_sampling_rows(const StepRow& row, int64_t first_page) {
  const SamplingParams& params = row.request->sampling;
  const int64_t prompt_length = std::ssize(row.request->prompt);
  std::map<TokenId, float> biases = params.logit_bias;
  if (!row.masked && row.length() - prompt_length < params.min_new_tokens) {
    for (const TokenId token : params.stop_tokens) {
      biases[token] = -std::numeric_limits<float>::infinity();
    }
  }
  for (int64_t draw = 0; draw < row.draws(); ++draw) {
    const int32_t request_index = limits_.index_of_draw(row.request_index, draw);
    append(host_.sampling, sampling_rows_,
           {.request_index = request_index,
            .temperature = params.temperature,
            .top_k = params.top_k,
            .top_p = params.top_p,
            .min_p = params.min_p,
            .repetition_penalty = params.repetition_penalty,
            .frequency_penalty = params.frequency_penalty,
            .presence_penalty = params.presence_penalty,
            .prompt_length = narrow(prompt_length - row.request->resumed),
            .length = narrow(row.length() + draw),
            .first_page = first_page,
            .first_bias = narrow(biases_),
            .biases = narrow(std::ssize(biases)),
            .mask = row.masked ? narrow(masks_++) : kNoMask,
            .seed = params.seed});
    add_logit_row(tokens_ - row.draws() + draw, logprobs_of(row),
                  TokenRef::last_sampled(request_index));
  }
  for (const auto& [token, bias] : biases) append(host_.biases, biases_, {token, bias});
}

void StagedStep::add_logit_row(int64_t token_row, const LogprobParams* params, TokenRef chosen) {
  int64_t rows = logit_rows();
  const int32_t row_in_tile = narrow(rows % limits_.logit_rows);
  append(host_.logit_rows, rows, narrow(token_row));
  int64_t queries = first_query_.back();
  if (params != nullptr) {
    append(host_.queries, queries, {row_in_tile, chosen});
    for (const TokenId token : params->tokens) {
      append(host_.queries, queries, {row_in_tile, TokenRef::known(token)});
    }
    top_logprobs_ = std::max(top_logprobs_, params->top);
  }
  first_query_.push_back(queries);
}

int64_t StagedStep::first_row_with_logits() const {
  const std::span<const int32_t> rows(host_.logit_rows.data, logit_rows());
  return rows.empty() ? tokens_ - 1 : std::ranges::min(rows);
}

void StagedStep::upload(Device& device) const {
  const auto copy = [&]<class T>(View<T, 1> StepArrays::* array, int64_t count) {
    if (count == 0) return;
    device.upload((device_.*array).data, (host_.*array).data, count * int64_t{sizeof(T)});
  };
  copy(&StepArrays::tokens, tokens_);
  copy(&StepArrays::sequences, sequences_);
  copy(&StepArrays::pages, pages_);
  if (limits_.window_tokens > 0) copy(&StepArrays::window_pages, pages_);
  if (limits_.recurrent) copy(&StepArrays::checkpoints, pages_);
  if (cuts_.borrows) {
    copy(&StepArrays::lent_pages, borrowing_.lent_pages.shape[0]);
    copy(&StepArrays::borrowed_pages, pages_);
    copy(&StepArrays::borrowed_tokens, tokens_);
  }
  copy(&StepArrays::logit_rows, logit_rows());
  copy(&StepArrays::sampling, sampling_rows_);
  copy(&StepArrays::biases, biases_);
  copy(&StepArrays::queries, first_query_.back());
}

void StagedStep::upload_masks(Device& device) const {
  if (masks_ == 0) return;
  const std::vector<MaskWord>& words = plan_.masks.get();
  SHOAL_CHECK(std::ssize(words) == masks_ * host_.masks.shape[1], "{} masks have {} words", masks_,
              words.size());
  std::ranges::copy(words, host_.masks.data);
  device.upload(device_.masks.data, host_.masks.data,
                std::ssize(words) * int64_t{sizeof(MaskWord)});
}

void StagedStep::download(Device& device) const {
  const auto copy = [&]<class T>(View<T, 1> StepArrays::* array, int64_t count) {
    if (count == 0) return;
    device.download((host_.*array).data, (device_.*array).data, count * int64_t{sizeof(T)});
  };
  copy(&StepArrays::sampled, sampling_rows_);
  copy(&StepArrays::answers, first_query_.back());
  copy(&StepArrays::top_tokens, logit_rows() * top_logprobs_);
  copy(&StepArrays::top_logprobs, logit_rows() * top_logprobs_);
}

PositionScores StagedStep::scores_at(int64_t logit_row, TokenId chosen,
                                     const LogprobParams& params) const {
  const float* answer = host_.answers.data + first_query_[logit_row];
  PositionScores scores{.chosen = {chosen, *answer}};
  for (const TokenId token : params.tokens) scores.requested.push_back({token, *++answer});
  const int64_t first = logit_row * top_logprobs_;
  for (int64_t i = first; i < first + params.top; ++i) {
    scores.top.push_back({host_.top_tokens[i], host_.top_logprobs[i]});
  }
  return scores;
}

StepResult StagedStep::result() const {
  StepResult result{.id = plan_.id, .was_halved = cuts_.half > 0};
  int64_t sampling_row = 0;
  int64_t scored_row = sampling_rows_;
  for (const StepRow& row : plan_.rows) {
    const Request& request = *row.request;
    RowResult& out = result.rows.emplace_back();
    for (int64_t i = 0; i < row.scored; ++i) {
      out.prompt_scores.push_back(
          scores_at(scored_row++, request.prompt[row.first_scored + i], *request.logprobs));
      out.non_finite |= std::isnan(out.prompt_scores.back().chosen.logprob);
    }
    for (int64_t draw = 0; draw < row.draws(); ++draw) {
      if (draw > 0 && row.drafts[draw - 1] != out.tokens.back()) break;
      const TokenId token = out.tokens.emplace_back(host_.sampled[sampling_row + draw]);
      out.non_finite |= token == kNonFiniteLogits;
      if (!request.logprobs) continue;
      out.scores.push_back(scores_at(sampling_row + draw, token, *request.logprobs));
    }
    sampling_row += row.draws();
  }
  return result;
}

}  // namespace shoal
