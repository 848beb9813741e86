#include "runner/runner.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "model/rope.h"
#include "plan/caches.h"

namespace shoal {
namespace {

bool is_decode(const StepPlan& step) {
  return std::ranges::all_of(step.rows, [](const StepRow& row) {
    return row.tokens.size() == 1 && row.samples && row.scored == 0;
  });
}

}  // namespace

Runner::Runner(const Plan& plan, Device& device, Comm& comm, TensorSource& source,
               const LoadProgress& progress)
    : Runner(plan, device, comm, load_weights(plan, source, device, progress)) {}

Runner::Runner(Plan plan, Device& device, Comm& comm, LoadedWeights loaded)
    : plan_(std::move(plan)),
      device_(device),
      comm_(comm),
      memory_(std::move(loaded.vectors)),
      decoder_(plan_.model, std::move(loaded.weights)) {
  allocate();
  fill_tables();
  for (const int64_t rows : plan_.limits.graph_batches) capture(rows);
  launch({})();
  check_plan_held();
}

void Runner::allocate() {
  const Allocate on_device = [this](int64_t bytes) {
    return memory_.emplace_back(device_.allocate(bytes)).get();
  };
  const Allocate on_host = [this](int64_t bytes) {
    return memory_.emplace_back(device_.allocate_staging(bytes)).get();
  };
  const Sizing& sizing = device_.sizing();
  device_.reserve(plan_.workload);
  space_ = declare_workspace(plan_.model, plan_.layout, plan_.limits, sizing.activation_type(),
                             on_device);
  space_.index = declare_index_space(plan_, sizing, on_device);
  tables_ = declare_tables(plan_.model, plan_.limits, on_device);
  arrays_ = declare_step_arrays(plan_.model, plan_.limits, on_device);
  for (HostSlot& slot : slots_) {
    slot = {declare_step_arrays(plan_.model, plan_.limits, on_host), device_.make_fence()};
  }

  const int64_t pages = plan_.kv_pages + 1;
  const int64_t page_size = plan_.limits.page_size;
  kv_.layers = declare_caches(plan_, sizing, pages, on_device);
  std::byte* token_pool = on_device(pages * page_size * int64_t{sizeof(TokenId)});
  kv_.tokens = {reinterpret_cast<TokenId*>(token_pool), {pages, page_size}};
}

void Runner::fill_tables() {
  const std::vector<float> rope =
      rope_table(plan_.model.rope, tables_.rope.shape[0], tables_.rope.shape[1]);
  device_.upload(tables_.rope.data, rope.data(), std::ssize(rope) * int64_t{sizeof(float)});
  std::vector<int32_t> slots(tables_.slot_of_expert.shape[0]);
  std::iota(slots.begin(), slots.end(), 0);
  if (!slots.empty()) {
    device_.upload(tables_.slot_of_expert.data, slots.data(),
                   std::ssize(slots) * int64_t{sizeof(int32_t)});
  }
  slots_[0].done->record();
  slots_[0].done->wait();
}

void Runner::capture(int64_t rows) {
  const auto padding =
      std::make_shared<StagedStep>(StepPlan{}, rows, plan_.limits, slots_[0].arrays, arrays_);
  padding->upload(device_);
  run_uncaptured(*padding);
  slots_[0].done->record();
  slots_[0].done->wait();
  graphs_[rows] = {.forward = device_.capture([this, padding, rows] {
                     forward(*padding);
                     compute_logits(0, rows);
                   }),
                   .sample = device_.capture([this, rows] { sample(0, rows); })};
}

void Runner::check_plan_held() const {
  SHOAL_CHECK(device_.allocated_bytes() == plan_.bytes.allocated(),
              "{} bytes were allocated and {} planned", device_.allocated_bytes(),
              plan_.bytes.allocated());
}

PendingStep Runner::launch(StepPlan step) {
  for (const StepRow& row : step.rows) {
    for (const PageId page : row.pages) {
      SHOAL_CHECK(page > kReservedPage && static_cast<int64_t>(page) <= plan_.kv_pages,
                  "page {} is not among the {}", static_cast<int64_t>(page), plan_.kv_pages);
    }
  }
  const HostSlot& slot = slots_[launched_++ % kMaxStepsInFlight];
  const auto bucket = is_decode(step) ? graphs_.lower_bound(std::ssize(step.rows)) : graphs_.end();
  const int64_t padded_rows = bucket == graphs_.end() ? 0 : bucket->first;
  const auto staged = std::make_shared<StagedStep>(std::move(step), padded_rows, plan_.limits,
                                                   slot.arrays, arrays_);
  staged->upload(device_);
  if (padded_rows > 0) {
    bucket->second.forward();
    staged->upload_masks(device_);
    bucket->second.sample();
    score(*staged, 0, padded_rows);
  } else {
    run_uncaptured(*staged);
  }
  staged->download(device_);
  slot.done->record();
  return [staged, &slot] {
    slot.done->wait();
    return staged->result();
  };
}

void Runner::run_uncaptured(const StagedStep& step) {
  forward(step);
  for (int64_t first = 0; first < step.logit_rows(); first += plan_.limits.logit_rows) {
    const int64_t rows = std::min(plan_.limits.logit_rows, step.logit_rows() - first);
    compute_logits(first, rows);
    if (first == 0) step.upload_masks(device_);
    if (first < step.sampling_rows()) sample(first, std::min(rows, step.sampling_rows() - first));
    score(step, first, rows);
  }
}

void Runner::forward(const StagedStep& step) {
  decoder_.forward({device_.ops(), comm_, space_, tables_, kv_, step.tokens(), step.runs()});
}

void Runner::compute_logits(int64_t first, int64_t rows) {
  decoder_.logits(device_.ops(), space_, arrays_.logit_rows.rows(first, rows));
}

void Runner::sample(int64_t first, int64_t rows) {
  device_.ops().run(Sample{space_.logits.rows(0, rows), arrays_.sampling.rows(first, rows),
                           arrays_.biases, arrays_.masks, arrays_.pages, kv_.tokens,
                           tables_.sampled_by_seat, arrays_.sampled.rows(first, rows)});
}

void Runner::score(const StagedStep& step, int64_t first, int64_t rows) {
  const int64_t first_query = step.first_query(first);
  const int64_t queries = step.first_query(first + rows) - first_query;
  if (queries == 0) return;
  const int64_t top = step.top_logprobs();
  device_.ops().run(Logprobs{space_.logits.rows(0, rows),
                             arrays_.queries.rows(first_query, queries),
                             tables_.sampled_by_seat,
                             arrays_.answers.rows(first_query, queries),
                             {arrays_.top_tokens.data + first * top, {rows, top}},
                             {arrays_.top_logprobs.data + first * top, {rows, top}}});
}

}  // namespace shoal
