#include "runtime/runner/runner.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "model/layers/rope.h"
#include "runtime/runner/adapter_slots.h"

namespace shoal {
namespace {

void check_ids(const StepRow& row, const MemoryPlan& plan) {
  const auto check = [](const char* noun, PageId id, int64_t least, int64_t most) {
    const auto number = static_cast<int64_t>(id);
    SHOAL_CHECK(number >= least && number <= most, "{} {} is not among the {}", noun, number, most);
  };
  for (const PageId page : row.pages) check("page", page, 1, plan.kv_pages);
  if (plan.window_pages > 0) {
    for (const PageId page : row.window_pages) check("window page", page, 0, plan.window_pages);
  }
  if (!plan.limits.recurrent) return;
  check("slot", row.state.slot, 1, plan.slots());
  check("checkpoint", row.state.checkpoint, 0, plan.checkpoints);
  for (const StepRow::Save& save : row.saves)
    check("checkpoint", save.checkpoint, 1, plan.checkpoints);
}

}  // namespace

Runner::Runner(MemoryPlan plan, Device& device, Fabric* fabric, TensorSource& source,
               const StartUp& start)
    : plan_(std::move(plan)),
      device_(device),
      patience_seconds_(start.patience_seconds),
      loaded_(load(fabric, source, start)),
      decoder_(plan_.model, loaded_.weights) {
  allocate_workspaces();
  start.size_kv(plan_, allocated_bytes());
  device_.allocate_in(start.caches_in);
  allocate_kv();
  device_.allocate_in(Region::kLasting);
  fill_tables();
  if (plan_.limits.records_experts && plan_.layout.attention_rank() == 0)
    routed_.emplace(plan_, device_, kv_);
  if (loaded_.weights.drafter) {
    drafter_.emplace(
        DraftRunner::Parts{plan_, device_, peers_, decoder_, space_, tables_, kv_, arrays_},
        allocator(&Device::allocate), allocator(&Device::allocate_staging));
  }
  held_experts_ = experts_of_rank(plan_, tables_);
  if (!peers_) return;
  prepare_steps();
  if (start.tries_weights) {
    try_weights(false);
    if (!graphs_.empty()) try_weights(true);
  } else {
    warm_up();
  }
  SHOAL_CHECK(allocated_bytes() == plan_.bytes.allocated(),
              "{} bytes were allocated and {} planned", allocated_bytes(), plan_.bytes.allocated());
}

void Runner::leave() {
  try {
    wait_for(device_);
  } catch (const PeerLost&) {  // NOLINT(bugprone-empty-catch): the queue is empty all the same.
  }
  graphs_.clear();
  if (drafter_) drafter_->drop_graphs();
  experts_.reset();
  peers_.reset();
}

void Runner::adopt(Layout layout, const OpenSource& open) {
  plan_.layout = std::move(layout);
  load_experts(plan_.model, plan_.layout, held_experts_, loaded_.weights, open, device_);
  held_experts_ = experts_of_rank(plan_, tables_);
}

void Runner::join(Fabric& fabric) {
  peers_.emplace(plan_, device_, &fabric, patience_seconds_);
  prepare_steps();
  warm_up();
}

LoadedWeights Runner::load(Fabric* fabric, TensorSource& source, const StartUp& start) {
  if (fabric != nullptr || plan_.layout.ranks == 1)
    start.connected(peers_.emplace(plan_, device_, fabric, patience_seconds_, start.neighbours));
  uncounted_bytes_ = device_.allocated_bytes() - plan_.bytes.exchange;
  device_.allocate_in(start.weights_in);
  LoadedWeights loaded =
      load_weights(plan_.model, plan_.layout, plan_.limits.mtp, source, device_, start.progress);
  device_.allocate_in(Region::kLasting);
  start.progress(plan_.bytes.weights);
  return loaded;
}

void Runner::reload(TensorSource& source, const LoadProgress& progress) {
  reload_weights(plan_.model, held_experts_, source, device_, progress, loaded_);
  if (!loaded_.weights.rope_factors.empty()) fill_tables();
}

void Runner::install(Adapter& adapter, int64_t slot) {
  SHOAL_CHECK(slot >= 0 && slot < plan_.adapters.slots);
  fill_slot(adapters_, slot, adapter, held_experts_, device_);
}

Allocate Runner::allocator(Buffer (Device::*source)(int64_t)) {
  return [this, source](int64_t bytes) {
    return memory_.emplace_back((device_.*source)(bytes)).get();
  };
}

void Runner::allocate_workspaces() {
  const Allocate on_device = allocator(&Device::allocate);
  const Allocate on_host = allocator(&Device::allocate_staging);
  device_.reserve(plan_.workload);
  space_ = declare_workspace(plan_, loaded_.weights, device_.sizing(), on_device);
  tables_ = declare_tables(plan_, loaded_.weights.layers, on_device);
  adapters_ = declare_adapters(plan_, loaded_.weights.sites, device_.sizing(), on_device);
  tables_.adapters = adapters_.adapters;
  arrays_ = declare_step_arrays(plan_.model, plan_.limits, on_device);
  if (plan_.host_tier.relay_bytes > 0) relay_ = on_device(plan_.host_tier.relay_bytes);
  for (HostSlot& slot : slots_) {
    slot = {declare_step_arrays(plan_.model, plan_.limits, on_host), device_.make_fence()};
  }
}

void Runner::allocate_kv() {
  const Allocate on_device = allocator(&Device::allocate);
  const int64_t pages = plan_.kv_pages + 1;
  const int64_t page_size = plan_.limits.page_size;
  kv_ = declare_caches(plan_, loaded_.weights.layers, device_.sizing(), on_device);
  std::byte* token_pool = on_device(pages * page_size * int64_t{sizeof(TokenId)});
  kv_.tokens = {reinterpret_cast<TokenId*>(token_pool), {pages, page_size}};
  if (plan_.host_tier.pages > 0) host_pages_.emplace(plan_, device_, kv_, relay_);
}

void Runner::fill_tables() {
  std::set<const float*> filled{nullptr};
  for (int64_t layer = 0; layer < std::ssize(tables_.rope); ++layer) {
    const View<float, 2>& table = tables_.rope[layer];
    if (!filled.insert(table.data).second) continue;
    std::span<const float> factors;
    if (layer < plan_.model.layer_count()) factors = loaded_.weights.rope_factors;
    const std::vector<float> values =
        rope_table(plan_.model.rope_of(layer), table.shape[0], table.shape[1], factors);
    device_.upload(table.data, values.data(), std::ssize(values) * int64_t{sizeof(float)});
    wait_for(device_);
  }
}

// Like the warm-up, it computes only padding, and so writes to no request's pages.
void Runner::prepare_steps() {
  experts_.emplace(plan_, device_, *peers_, decoder_, tables_, adapters_, held_experts_);
  if (drafter_) drafter_->capture_passes();
  for (const int64_t rows : plan_.limits.graph_batches) capture({false, rows});
  for (const int64_t rows : plan_.limits.verify_batches) capture({true, rows});
}

void Runner::warm_up() {
  launch({.groups = std::vector<StepSize>(plan_.layout.attention_groups, {.decodes = false})})();
}

void Runner::capture(Bucket bucket) {
  const GroupRows groups = padded_to(plan_, bucket);
  const auto padding = stage({}, groups, slots_[0]);
  run_uncaptured(*padding, groups);
  wait_for(device_);
  const std::function<void()> to_logits = [this, padding, groups] {
    forward(*padding, groups);
    if (has_head()) compute_logits(groups, 0);
  };
  DecodeGraphs& graphs = graphs_[bucket];
  graphs.forward = peers_->can_be_captured(bucket.rows) ? device_.capture(to_logits) : to_logits;
  if (has_head()) graphs.sample = device_.capture([this, bucket] { sample(0, bucket.rows); });
  if (drafter_) drafter_->capture_store(padding);
}

// What it leaves in the first page and slot belongs to no request, and the experts' load starts
// afresh.
void Runner::try_weights(bool in_graph) {
  const auto token = static_cast<TokenId>(plan_.model.vocab / 2);
  const auto request = std::make_shared<Request>();
  request->prompt = {token};
  StepPlan step;
  StepRow& row = step.rows.emplace_back(request);
  row.tokens = {TokenRef::known(token)};
  row.pages = {PageId{1}};
  if (plan_.window_pages > 0) row.window_pages = row.pages;
  if (plan_.limits.recurrent) row.state.slot = slot_of_request(0);
  row.samples = true;
  step.groups.assign(plan_.layout.attention_groups,
                     {.tokens = 1, .logit_rows = 1, .decodes = in_graph});
  step.experts.report_load = plan_.layout.counts_load;
  if (std::ranges::none_of(launch(std::move(step))().rows, &RowResult::non_finite)) return;
  throw failure(
      fmt::format("a trial step on token {} gave logits that are not finite{}", token,
                  in_graph ? " in a decode graph" : ""),
      in_graph
          ? "start with --disable-cuda-graph, and report this message"
          : "the checkpoint holds NaN or infinity, or overflows: download or convert it again");
}

std::shared_ptr<StagedStep> Runner::stage(StepPlan step, const GroupRows& groups,
                                          const HostSlot& slot) {
  auto staged =
      std::make_shared<StagedStep>(std::move(step), groups.bucket, run_cuts(plan_, groups),
                                   plan_.limits, page_tables_, slot.arrays, arrays_);
  staged->upload(device_);
  return staged;
}

// Among several ranks the forward pass always runs, since other groups may have rows.
PendingStep Runner::launch(StepPlan step) {
  SHOAL_CHECK(host_pages_ || step.tiers.empty(), "a step has copies, and there is no host tier");
  if (!host_pages_) return launch_rows(std::move(step));
  const bool computes = step.is_idle() || !step.rows.empty() || plan_.layout.ranks > 1;
  return host_pages_->launch(std::move(step), peers_->fabric(), [&](StepPlan rest) {
    return computes ? launch_rows(std::move(rest)) : launch_no_rows(rest);
  });
}

PendingStep Runner::launch_no_rows(const StepPlan& step) {
  const HostSlot& slot = slots_[launched_++ % kMaxStepsInFlight];
  const auto add_load = experts_->launch(step.experts);
  slot.done->record();
  return [id = step.id, &slot, add_load] {
    slot.done->wait();
    StepResult result{.id = id};
    if (add_load) add_load(result);
    return result;
  };
}

PendingStep Runner::launch_rows(StepPlan step) {
  for (const StepRow& row : step.rows) check_ids(row, plan_);
  const int64_t turn = launched_++ % kMaxStepsInFlight;
  const HostSlot& slot = slots_[turn];
  const GroupRows groups = group_rows(plan_, step);
  const auto staged = stage(std::move(step), groups, slot);
  if (groups.bucket.rows > 0) {
    run_captured(*staged);
  } else {
    run_uncaptured(*staged, groups);
  }
  if (has_head()) staged->download(device_);
  const auto add_experts = routed_ ? routed_->launch(staged->plan(), page_tables_, turn) : nullptr;
  const auto add_drafts = drafter_ ? drafter_->launch(*staged, turn) : nullptr;
  if (groups.bucket.rows == 0 && (drafter_ || plan_.layout.attention_cp > 1)) meet_group();
  const auto add_load = experts_->launch(staged->plan().experts);
  slot.done->record();
  return [this, staged, &slot, add_experts, add_drafts, add_load] {
    slot.done->wait();
    StepResult result = has_head() ? staged->result() : StepResult{.id = staged->plan().id};
    if (add_experts) add_experts(result);
    if (add_drafts) add_drafts(result);
    if (add_load) add_load(result);
    return result;
  };
}

// A group's first rank reports the step, and a decode server then reads every rank's entries. So it
// must hear from them after they have stored their last.
void Runner::meet_group() {
  peers_->comm(std::vector<int64_t>(plan_.layout.attention_groups, 1), true)
      .sum_attention(space_.delta.rows(0, 1));
}

void Runner::run_captured(const StagedStep& step) {
  const DecodeGraphs& graphs = graphs_.at(step.bucket());
  graphs.forward();
  if (!has_head()) return;
  step.upload_masks(device_);
  graphs.sample();
  score(step, 0, step.bucket().rows);
}

void Runner::run_uncaptured(const StagedStep& step, const GroupRows& groups) {
  forward(step, groups);
  if (!has_head()) return;
  for (int64_t first = 0; first < std::ranges::max(groups.logits);
       first += plan_.limits.logit_rows) {
    const int64_t rows = compute_logits(groups, first);
    if (rows == 0) continue;
    if (first == 0) step.upload_masks(device_);
    if (first < step.sampling_rows()) sample(first, std::min(rows, step.sampling_rows() - first));
    score(step, first, rows);
  }
}

void Runner::forward(const StagedStep& step, const GroupRows& groups) {
  if (groups.halved) return forward_halves(step, groups);
  const int64_t first = first_wanted_row(plan_, step, groups);
  std::vector<int64_t> wanted_tokens = groups.tokens;
  const int64_t wanted = wanted_tokens[plan_.layout.attention_group()] -= first;
  Comm comm = peers_->comm(groups.tokens, groups.decodes, {}, groups.shares_rows);
  Comm wanted_comm = peers_->comm(wanted_tokens, groups.decodes);
  decoder_.forward({device_.ops(), comm, space_, tables_, kv_, step.tokens(), step.runs(0),
                    /*only_stores=*/false, step.borrowing()},
                   {device_.ops(), wanted_comm, space_.from_row(first), tables_, kv_,
                    step.tokens().rows(first, wanted)});
}

void Runner::forward_halves(const StagedStep& step, const GroupRows& groups) {
  std::vector<int64_t> halves = groups.tokens;
  for (int64_t& tokens : halves) tokens /= 2;
  const int64_t half = halves[plan_.layout.attention_group()];
  Comm first = peers_->comm(halves, groups.decodes, 0);
  Comm second = peers_->comm(halves, groups.decodes, 1);
  decoder_.forward_halves(
      {device_.ops(), first, space_, tables_, kv_, step.tokens().rows(0, half), step.runs(0)},
      {device_.ops(), second, space_.from_row(half), tables_, kv_, step.tokens().rows(half, half),
       step.runs(1)});
}

// The tile of logit rows that starts at `first`. Gives how many of them are this group's.
int64_t Runner::compute_logits(const GroupRows& groups, int64_t first) {
  Comm comm = peers_->comm(groups.tokens, groups.decodes);
  std::vector<int64_t> tile = groups.logits;
  for (int64_t& rows : tile) rows = std::clamp<int64_t>(rows - first, 0, plan_.limits.logit_rows);
  const int64_t rows = tile[plan_.layout.attention_group()];
  decoder_.logits(device_.ops(), comm, space_, arrays_.logit_rows.rows(first, rows), tile);
  return rows;
}

void Runner::sample(int64_t first, int64_t rows) {
  device_.ops().run(Sample{space_.logits.rows(0, rows), arrays_.sampling.rows(first, rows),
                           arrays_.biases, arrays_.masks, arrays_.pages, kv_.tokens,
                           tables_.last_sampled_tokens, arrays_.sampled.rows(first, rows)});
}

void Runner::score(const StagedStep& step, int64_t first, int64_t rows) {
  const int64_t first_query = step.first_query(first);
  const int64_t queries = step.first_query(first + rows) - first_query;
  if (queries == 0) return;
  const int64_t top = step.top_logprobs();
  device_.ops().run(Logprobs{space_.logits.rows(0, rows),
                             arrays_.queries.rows(first_query, queries),
                             tables_.last_sampled_tokens,
                             arrays_.answers.rows(first_query, queries),
                             {arrays_.top_tokens.data + first * top, {rows, top}},
                             {arrays_.top_logprobs.data + first * top, {rows, top}}});
}

}  // namespace shoal
