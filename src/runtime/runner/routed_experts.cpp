#include "runtime/runner/routed_experts.h"

namespace shoal {
namespace {

// The row that ends a prompt gives all of it, and each later one the positions that it draws after.
Range reported_positions(const StepRow& row) {
  const Request& request = *row.request;
  const bool ends_prompt = row.length() == std::ssize(request.prompt);
  if (!request.experts_from || !(ends_prompt || row.samples)) return {};
  const int64_t first = std::max(*request.experts_from, ends_prompt ? 0 : row.length() - 1);
  return {first, std::max<int64_t>(row.first_position + row.token_rows() - first, 0)};
}

}  // namespace

RoutedExperts::RoutedExperts(const MemoryPlan& plan, Device& device, const KvPools& kv)
    : plan_(plan), device_(device), record_(kv.experts), staged_rows_(plan.limits.draws()) {
  for (Buffer& buffer : staging_)
    buffer = device.allocate_staging(staged_rows_ * record_.stride[0] * int64_t{sizeof(int32_t)});
}

std::function<void(StepResult&)> RoutedExperts::launch(const StepPlan& step,
                                                       const PageTables& pages, int64_t turn) {
  const int64_t width = record_.stride[0];
  std::vector<Range> reported;
  int64_t positions = 0;
  for (const StepRow& row : step.rows)
    positions += reported.emplace_back(reported_positions(row)).count;
  if (positions == 0) return {};

  const auto unstaged =
      std::make_shared<std::vector<int32_t>>(positions > staged_rows_ ? positions * width : 0);
  int32_t* const copies =
      unstaged->empty() ? reinterpret_cast<int32_t*>(staging_.at(turn).get()) : unstaged->data();
  int32_t* next = copies;
  for (size_t i = 0; i < reported.size(); ++i) {
    download(reported[i], pages.of(step.rows[i].request_index), next);
    next += reported[i].count * width;
  }
  const int64_t top_k = record_.shape[2];
  const int64_t whole_width = plan_.model.layer_count() * top_k;
  const int64_t offset = plan_.layout.layers_of(plan_.layout.stage, plan_.model).first * top_k;
  return [reported, unstaged, copies, width, whole_width, offset](StepResult& result) {
    result.rows.resize(reported.size());
    const int32_t* copy = copies;
    for (size_t i = 0; i < reported.size(); ++i) {
      std::vector<int32_t>& experts = result.rows[i].experts;
      experts.resize(reported[i].count * whole_width);
      for (int64_t position = 0; position < reported[i].count; ++position, copy += width)
        std::copy_n(copy, width, &experts[position * whole_width + offset]);
    }
  };
}

// One copy for each run of consecutive pages.
void RoutedExperts::download(Range positions, std::span<const PageId> pages, int32_t* into) {
  const int64_t page_size = plan_.limits.page_size;
  const int64_t width = record_.stride[0];
  const auto slot_at = [&](int64_t position) { return slot_of(pages.data(), page_size, position); };
  const int64_t last = positions.first + positions.count;
  for (int64_t first = positions.first, end = 0; first < last; first = end) {
    end = round_up(first + 1, page_size);
    while (end < last && slot_at(end) == slot_at(end - 1) + 1) end += page_size;
    end = std::min(end, last);
    device_.download(into + (first - positions.first) * width, record_[slot_at(first)].data,
                     (end - first) * width * int64_t{sizeof(int32_t)});
  }
}

}  // namespace shoal
