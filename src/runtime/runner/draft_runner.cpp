#include "runtime/runner/draft_runner.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shoal {
namespace {

template <class T>
void upload(Device& device, const View<T, 1>& to, const T* from, int64_t count) {
  device.upload(to.data, from, count * int64_t{sizeof(T)});
}

// A draft is drawn with the noise that the model's own draw at its position will get, so the two
// mostly agree where their distributions do. Penalties and masks would need the drafts before it.
SamplingRow draft_sampling(SamplingRow row, int32_t request_index, int32_t position) {
  row.request_index = request_index;
  row.length = position;
  row.repetition_penalty = 1;
  row.frequency_penalty = 0;
  row.presence_penalty = 0;
  row.mask = kNoMask;
  return row;
}

}  // namespace

DraftRunner::DraftRunner(const Parts& parts, const Allocate& on_device, const Allocate& on_host)
    : parts_(parts),
      limits_(parts.plan.limits),
      most_passes_(limits_.draft_tokens - 1),
      space_(declare_draft_space(limits_, on_device)),
      arrays_(declare_draft_arrays(limits_, on_device)) {
  for (DraftArrays& slot : slots_) slot = declare_draft_arrays(limits_, on_host);
  std::vector<int32_t> numbers(limits_.tokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  upload(parts_.device, space_.every_row, numbers.data(), limits_.tokens);
  wait_for(parts_.device);
}

void DraftRunner::drop_graphs() {
  store_graphs_.clear();
  pass_graphs_.clear();
}

std::function<void()> DraftRunner::graph_of(const std::function<void()>& calls,
                                            bool can_be_captured) const {
  calls();
  wait_for(parts_.device);
  return can_be_captured ? parts_.device.capture(calls) : calls;
}

void DraftRunner::capture_store(const std::shared_ptr<const StagedStep>& padding) {
  upload(parts_.device, arrays_.shifted, padding->host().tokens.data, padding->bucket().rows);
  store_graphs_[padding->bucket()] = graph_of([this, padding] { store(*padding); }, true);
}

void DraftRunner::capture_passes() {
  const DraftArrays& host = slots_[0];
  for (const int64_t rows : limits_.graph_batches) {
    pad_passes(host, rows);
    upload_passes(host, rows);
    const std::vector<int64_t> group_rows(parts_.plan.layout.attention_groups, rows);
    const int64_t tokens = rows * (limits_.drafts_blocks() ? most_passes_ : 1);
    for (int64_t pass = 0; pass < most_passes_; ++pass) {
      pass_graphs_[rows].push_back(
          graph_of([this, pass, group_rows] { run_pass(pass, group_rows); },
                   parts_.peers->can_be_captured(tokens)));
    }
  }
}

DraftRunner::AddDrafts DraftRunner::launch(const StagedStep& step, int64_t slot) {
  const DraftArrays& host = slots_[slot];
  if (!limits_.drafts_blocks()) {
    shift_tokens(step, host);
    upload(parts_.device, arrays_.shifted, host.shifted.data, step.tokens().shape[0]);
  }
  if (step.bucket().rows > 0) {
    store_graphs_.at(step.bucket())();
  } else {
    store(step);
  }

  // Every group makes as many passes as any, with one row of padding if it has none.
  int64_t passes = 0;
  std::vector<int64_t> group_rows;
  for (const StepSize& size : step.plan().sizes()) {
    SHOAL_CHECK(size.draft_passes <= most_passes_ && size.drafting_rows <= limits_.drafting_rows(),
                "{} rows ask for {} drafts", size.drafting_rows, size.draft_passes);
    passes = std::max(passes, size.draft_passes);
    group_rows.push_back(std::max<int64_t>(size.drafting_rows, 1));
  }
  if (passes == 0) return {};
  const auto graphs = pass_graphs_.lower_bound(std::ranges::max(group_rows));
  const bool captured = graphs != pass_graphs_.end();
  const int64_t rows = captured ? graphs->first : group_rows[parts_.plan.layout.attention_group()];

  std::vector<Drafting> drafting = stage_passes(step, host, rows);
  upload_passes(host, rows);
  for (int64_t pass = 0; pass < passes; ++pass) {
    captured ? graphs->second[pass]() : run_pass(pass, group_rows);
  }
  parts_.device.download(host.drafts.data, arrays_.drafts.data,
                         passes * rows * int64_t{sizeof(TokenId)});
  return [drafting = std::move(drafting), &host, rows](StepResult& result) {
    for (int64_t r = 0; r < std::ssize(drafting); ++r) {
      for (int64_t pass = 0; pass < drafting[r].drafts; ++pass) {
        const TokenId draft = host.drafts[pass * rows + r];
        if (draft == kNonFiniteLogits) break;
        result.rows[drafting[r].row].next_drafts.push_back(draft);
      }
    }
  };
}

// A row that drew is paired with its draw. Past a wrong draft that is junk, which is overwritten
// before it is read.
void DraftRunner::shift_tokens(const StagedStep& step, const DraftArrays& host) const {
  std::copy_n(step.host().tokens.data, step.tokens().shape[0], host.shifted.data);
  StepToken* next = host.shifted.data;
  for (const StepRow& row : step.plan().rows) {
    for (size_t i = 1; i < row.tokens.size(); ++i) (next++)->token = row.tokens[i];
    if (!row.samples) (next++)->token = TokenRef::known(row.following);
    for (int64_t draw = 0; draw < row.draws(); ++draw) {
      (next++)->token = TokenRef::last_sampled(limits_.index_of_draw(row.request_index, draw));
    }
  }
}

void DraftRunner::pad_passes(const DraftArrays& host, int64_t rows) const {
  std::fill_n(host.rows.data, rows, DraftedRow{});
  if (limits_.drafts_blocks()) std::fill_n(host.shifted.data, rows, StepToken{});
  for (int64_t i = 0; i < most_passes_ * rows; ++i) {
    host.tokens[i] = {};
    const int64_t row_in_call = limits_.drafts_blocks() ? i : i % rows;
    host.sequences[i] = {.first_token = static_cast<int32_t>(row_in_call), .tokens = 1};
    host.sampling[i] = {};
  }
}

// As if no draft were kept. AcceptDrafts moves them on.
std::vector<DraftRunner::Drafting> DraftRunner::stage_passes(const StagedStep& step,
                                                             const DraftArrays& host,
                                                             int64_t rows) const {
  pad_passes(host, rows);
  std::vector<Drafting> drafting;
  int64_t tokens = 0;
  int64_t draws = 0;
  for (size_t index = 0; index < step.plan().rows.size(); ++index) {
    const StepRow& row = step.plan().rows[index];
    tokens += row.token_rows();
    draws += row.draws();
    if (row.next_drafts == 0) continue;
    const int64_t r = std::ssize(drafting);
    drafting.push_back({index, row.next_drafts});
    host.rows[r] = {.first_token = static_cast<int32_t>(tokens - row.draws()),
                    .first_sampled = static_cast<int32_t>(draws - row.draws()),
                    .drafts = static_cast<int32_t>(row.drafts.size())};
    const SamplingRow& sampling = step.host().sampling[draws - 1];
    const int32_t request_index =
        limits_.index_of_draw(row.request_index, 1);  // That draw has been read by now.
    const TokenRef latest = TokenRef::last_sampled(request_index);
    if (row.block > 0) host.shifted[r].token = latest;
    for (int64_t pass = 0; pass < std::max(row.next_drafts, row.block); ++pass) {
      const int64_t i = pass * rows + r;
      const auto position =
          static_cast<int32_t>(row.length() + pass);  // Of the token that it is fed.
      if (row.block > 0) {
        // Each token is a sequence that ends where the block does, so it sees all of the block.
        host.tokens[i] =
            step_token(row, TokenRef::known(limits_.block_filler), position, limits_.page_size);
        host.sequences[i].length = static_cast<int32_t>(row.length() + row.block);
      } else {
        host.tokens[i] = step_token(row, latest, position - 1, limits_.page_size);
        host.sequences[i].length = position;
      }
      host.sequences[i].first_page = sampling.first_page;
      host.sequences[i].state.slot = row.state.slot;
      host.sampling[i] = draft_sampling(sampling, request_index, position + 1);
    }
  }
  return drafting;
}

void DraftRunner::upload_passes(const DraftArrays& host, int64_t rows) const {
  upload(parts_.device, arrays_.rows, host.rows.data, rows);
  if (limits_.drafts_blocks()) upload(parts_.device, arrays_.shifted, host.shifted.data, rows);
  upload(parts_.device, arrays_.tokens, host.tokens.data, most_passes_ * rows);
  upload(parts_.device, arrays_.sequences, host.sequences.data, most_passes_ * rows);
  upload(parts_.device, arrays_.sampling, host.sampling.data, most_passes_ * rows);
}

void DraftRunner::store(const StagedStep& step) const {
  const int64_t tokens = step.tokens().shape[0];
  std::vector runs(step.runs(0).begin(), step.runs(0).end());
  for (const AttentionRun& run : step.runs(1)) runs.emplace_back(run).first_token += tokens / 2;
  Comm unused = parts_.peers->comm({}, true);
  parts_.decoder.drafter().store(
      parts_.decoder,
      {parts_.device.ops(), unused, parts_.space, parts_.tables, parts_.kv,
       limits_.drafts_blocks() ? step.tokens() : arrays_.shifted.rows(0, tokens), runs,
       /*only_stores=*/true},
      space_.every_row);
}

void DraftRunner::accept_drafts(int64_t rows) const {
  const StepArrays& step = parts_.arrays;
  const std::array shape{most_passes_, rows};
  parts_.device.ops().run(AcceptDrafts{arrays_.rows.rows(0, rows),
                                       step.tokens,
                                       step.sampled,
                                       step.pages,
                                       limits_.page_size,
                                       space_.last_kept.rows(0, rows),
                                       {arrays_.tokens.data, shape},
                                       {arrays_.sequences.data, shape},
                                       {arrays_.sampling.data, shape},
                                       step.window_pages});
}

// From these of the staged token rows to the first rows of the logits.
void DraftRunner::forward(Range token_rows, const std::vector<int64_t>& group_rows,
                          View<const int32_t, 1> from) const {
  const StepArrays& step = parts_.arrays;
  const auto [first, count] = token_rows;
  const AttentionRun run{
      .tokens = count,
      .sequences = {arrays_.sequences.rows(first, count), step.pages, 1, step.window_pages}};
  Comm comm = parts_.peers->comm(group_rows, true);
  const Pass pass{parts_.device.ops(),
                  comm,
                  parts_.space,
                  parts_.tables,
                  parts_.kv,
                  arrays_.tokens.rows(first, count),
                  {&run, 1}};
  const Drafter& drafter = parts_.decoder.drafter();
  drafter.forward(parts_.decoder, pass, from);
  drafter.logits(parts_.decoder, pass, space_.every_row, group_rows);
}

void DraftRunner::run_pass(int64_t pass, const std::vector<int64_t>& group_rows) const {
  Ops& ops = parts_.device.ops();
  const StepArrays& step = parts_.arrays;
  const int64_t rows = group_rows[parts_.plan.layout.attention_group()];
  const auto own = [&](const auto& array) { return array.rows(pass * rows, rows); };
  if (pass == 0) accept_drafts(rows);
  View<float, 2> logits = parts_.space.logits.rows(0, rows);
  if (limits_.drafts_blocks()) {
    std::vector<int64_t> block_rows = group_rows;
    for (int64_t& count : block_rows) count *= most_passes_;
    if (pass == 0) forward({0, most_passes_ * rows}, block_rows, {});
    logits = own(parts_.space.logits);
    Comm unused = parts_.peers->comm({}, true);
    const auto previous = (pass == 0 ? arrays_.tokens : arrays_.shifted).rows(0, rows);
    parts_.decoder.drafter().condition(
        {ops, unused, parts_.space, parts_.tables, parts_.kv, previous}, logits,
        parts_.space.logits.rows(most_passes_ * rows, rows));
  } else {
    forward({pass * rows, rows}, group_rows, pass == 0 ? space_.last_kept : space_.every_row);
  }
  ops.run(Sample{logits, own(arrays_.sampling), step.biases, step.masks, step.pages,
                 parts_.kv.tokens, parts_.tables.last_sampled_tokens, own(arrays_.drafts)});
}

}  // namespace shoal
