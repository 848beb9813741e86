#include "runtime/speed/step_timer.h"

#include <algorithm>

#include "model/plan/exchange.h"
#include "model/plan/weight_counter.h"

namespace shoal::speed {
namespace {

// Layers ask whether a buffer exists, and no timer reads one.
std::byte* placeholder(int64_t bytes) {
  alignas(kAllocationAlignment) static constexpr std::byte kNothing{};
  return bytes > 0 ? const_cast<std::byte*>(&kNothing) : nullptr;
}

MemoryPlan on_one_rank(MemoryPlan plan) {
  Layout& layout = plan.layout;
  layout.stages = 1;
  layout.stage = 0;
  layout.stage_starts.clear();
  for (int64_t& home : layout.kv_homes) home = std::min<int64_t>(home, 0);
  return plan;
}

ModelWeights shapes_of_weights(const MemoryPlan& plan, const Sizing& sizing) {
  WeightCounter counter(sizing);
  return declare_weights(plan.model, plan.layout, plan.limits.mtp, counter);
}

std::array<ExpertLinkTimer, 2> both_lanes(Timeline& timeline, const RoundShape& shape) {
  return {{{timeline, shape}, {timeline, shape}}};
}

}  // namespace

StepPlan plan_step(const MemoryPlan& plan, const StepShape& shape) {
  const StepLimits& limits = plan.limits;
  const auto request = std::make_shared<Request>();
  StepPlan step;
  int32_t pages = 0;
  const auto add = [&](const Chunk& chunk, int64_t drafts) {
    const auto index = static_cast<int32_t>(step.rows.size());
    StepRow& row = step.rows.emplace_back(request, index, chunk.first_position);
    row.tokens.resize(chunk.tokens);
    row.samples = chunk.samples;
    row.drafts.resize(drafts);
    row.pages.resize(ceil_div(row.reach(), limits.page_size));
    for (PageId& page : row.pages) page = PageId{++pages};
    if (limits.window_tokens > 0) row.window_pages = row.pages;
    if (!limits.recurrent) return;
    row.state = {.slot = slot_of_request(index),
                 .from = static_cast<int32_t>(settled_position(chunk.first_position - 1)),
                 .to = static_cast<int32_t>(settled_position(row.length() - 1))};
  };
  for (int64_t i = 0; i < shape.decodes; ++i) add({shape.context - 1, 1, true}, shape.drafts);
  for (const Chunk& chunk : shape.chunks) add(chunk, 0);
  step.groups.assign(shape.groups, step.size());
  step.groups.resize(plan.layout.attention_groups);
  return step;
}

StepTimer::StepTimer(const MemoryPlan& plan, const Sizing& sizing, const Rates& rates,
                     double balancedness)
    : plan_(on_one_rank(plan)),
      timeline_{plan_, rates, balancedness},
      normal_links_(both_lanes(timeline_, round_shape(plan_, sizing, /*low_latency=*/false))),
      low_latency_links_(both_lanes(timeline_, round_shape(plan_, sizing, /*low_latency=*/true))),
      weights_(shapes_of_weights(plan_, sizing)),
      space_(declare_workspace(plan_, weights_, sizing, placeholder)),
      tables_(declare_tables(plan_, weights_.layers, placeholder)),
      kv_(declare_caches(plan_, weights_.layers, sizing, placeholder)),
      buffers_(declare_exchange(plan_, sizing, placeholder)),
      draft_space_(declare_draft_space(plan.limits, placeholder)),
      arrays_(declare_step_arrays(plan.model, plan.limits, [this](int64_t bytes) {
        return staging_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
      })) {}

Cost StepTimer::time(const StepShape& shape) {
  timeline_.spent = {};
  timeline_.links_free_at = 0;
  StepPlan planned = plan_step(plan_, shape);
  const GroupRows groups = group_rows(plan_, planned);
  count_rows(planned.size().tokens, shape.groups, groups.tokens);
  PageTables page_tables;
  const StagedStep step(std::move(planned), groups.bucket, run_cuts(plan_, groups), plan_.limits,
                        page_tables, arrays_, arrays_);
  forward(step, groups);
  sample(groups);
  if (plan_.limits.mtp) store_for_drafts(step);
  if (plan_.limits.mtp && shape.decodes > 0 && shape.drafts > 0) draft(shape);
  return timeline_.spent;
}

Comm StepTimer::comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half,
                     bool shares_rows) {
  const StepLimits& limits = plan_.limits;
  const bool low_latency = limits.low_latency_tokens > 0 && (decodes || limits.normal_tokens == 0);
  ExpertLinkTimer& link = (low_latency ? low_latency_links_ : normal_links_).at(half.value_or(0));
  return Comm({.layout = plan_.layout,
               .buffers = buffers_,
               .ops = ops_,
               .fabric = &fabric_,
               .link = &link,
               .round_tokens = link.shape().tokens,
               .tile_tokens = limits.tokens,
               .ordered_sums = plan_.workload.deterministic,
               .overlaps = half.has_value(),
               .shares_rows = shares_rows},
              std::move(group_tokens));
}

void StepTimer::count_rows(int64_t live, int64_t groups, const std::vector<int64_t>& padded) {
  timeline_.rows = {live, groups, padded[0], std::reduce(padded.begin(), padded.end())};
}

void StepTimer::forward(const StagedStep& step, const GroupRows& groups) {
  const auto pass = [&](Comm& channel, const Workspace& space, int64_t count, int half) {
    return Pass{ops_,
                channel,
                space,
                tables_,
                kv_,
                step.tokens().rows(space.first_row, count),
                step.runs(half),
                /*only_stores=*/false,
                step.borrowing()};
  };
  std::vector<int64_t> part = groups.tokens;
  if (groups.halved) {
    for (int64_t& tokens : part) tokens /= 2;
    Comm first = comm(part, groups.decodes, 0);
    Comm second = comm(part, groups.decodes, 1);
    decoder_.forward_halves(pass(first, space_, part[0], 0),
                            pass(second, space_.from_row(part[0]), part[0], 1));
    return;
  }
  const int64_t skipped = first_wanted_row(plan_, step, groups);
  part[0] -= skipped;
  Comm all = comm(groups.tokens, groups.decodes, {}, groups.shares_rows);
  Comm wanted = comm(part, groups.decodes);
  decoder_.forward(pass(all, space_, groups.tokens[0], 0),
                   pass(wanted, space_.from_row(skipped), part[0], 0));
}

void StepTimer::sample(const GroupRows& groups) {
  const int64_t most = plan_.limits.logit_rows;
  for (int64_t first = 0; first < std::ranges::max(groups.logits); first += most) {
    std::vector<int64_t> tile = groups.logits;
    for (int64_t& rows : tile) rows = std::clamp<int64_t>(rows - first, 0, most);
    Comm channel = comm(groups.tokens, groups.decodes);
    decoder_.logits(ops_, channel, space_, arrays_.logit_rows.rows(first, tile[0]), tile);
    if (tile[0] > 0) ops_.run(Sample{space_.logits.rows(0, tile[0])});
  }
}

void StepTimer::store_for_drafts(const StagedStep& step) {
  std::vector runs(step.runs(0).begin(), step.runs(0).end());
  for (const AttentionRun& run : step.runs(1))
    runs.emplace_back(run).first_token += step.tokens().shape[0] / 2;
  Comm unused = comm({}, true);
  decoder_.drafter().store(
      decoder_, {ops_, unused, space_, tables_, kv_, step.tokens(), runs, /*only_stores=*/true},
      draft_space_.every_row);
}

// A chained drafter runs once for each draft, and a block drafter once for all that it can make.
void StepTimer::draft(const StepShape& shape) {
  const StepLimits& limits = plan_.limits;
  const int64_t block = limits.drafts_blocks() ? limits.draft_tokens - 1 : 1;
  const auto graph = std::ranges::lower_bound(limits.graph_batches, shape.decodes);
  const bool is_captured = graph != limits.graph_batches.end();
  const int64_t rows = is_captured ? *graph : shape.decodes;
  std::vector<int64_t> tokens(shape.groups, rows * block);
  tokens.resize(plan_.layout.attention_groups, is_captured ? rows * block : block);
  count_rows(shape.decodes * block, shape.groups, tokens);

  std::vector<Sequence> sequences(tokens[0], {.tokens = 1});
  for (Sequence& sequence : std::span(sequences).first(shape.decodes * block))
    sequence.length = static_cast<int32_t>(shape.context);
  const AttentionRun run{.tokens = tokens[0],
                         .sequences = {{sequences.data(), {tokens[0]}}, arrays_.pages}};
  const Drafter& drafter = decoder_.drafter();
  const View<float, 2> logits = space_.logits.rows(0, rows);
  ops_.run(AcceptDrafts{});
  for (int64_t made = 0; made < shape.drafts; ++made) {
    Comm channel = comm(tokens, true);
    Pass pass{ops_, channel, space_, tables_, kv_, arrays_.tokens.rows(0, tokens[0]), {&run, 1}};
    if (made == 0 || !limits.drafts_blocks()) {
      drafter.forward(decoder_, pass, draft_space_.every_row);
      drafter.logits(decoder_, pass, draft_space_.every_row, tokens);
    }
    pass.tokens = pass.tokens.rows(0, rows);
    if (limits.drafts_blocks()) drafter.condition(pass, logits, logits);
    ops_.run(Sample{logits});
  }
}

}  // namespace shoal::speed
