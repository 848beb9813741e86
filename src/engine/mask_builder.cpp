#include "engine/mask_builder.h"

#include <algorithm>
#include <utility>

namespace shoal {

MaskBuilder::MaskBuilder(int64_t vocab)
    : words_(mask_words(vocab)), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void MaskBuilder::add(RequestId id, std::shared_ptr<GrammarMatcher> matcher) {
  guides_.emplace(id, Guide{id, std::move(matcher)});
}

void MaskBuilder::take_tokens(RequestId id, std::span<const TokenId> drawn) {
  if (const auto found = guides_.find(id); found != guides_.end()) {
    found->second.drawn.insert(found->second.drawn.end(), drawn.begin(), drawn.end());
  }
}

void MaskBuilder::order(StepPlan& step) {
  std::vector<Guide> rows;
  for (StepRow& row : step.rows) {
    row.masked = row.samples && guides_.contains(row.owner);
    if (row.masked) rows.push_back({.id = row.owner});
  }
  if (rows.empty()) return;
  SHOAL_CHECK(!ordered_, "two steps wait for their masks");
  ordered_ = Order{.rows = std::move(rows)};
  step.masks = ordered_->masks.get_future();
}

void MaskBuilder::start() {
  if (!ordered_) return;
  for (Guide& row : ordered_->rows) {
    const auto found = guides_.find(row.id);
    if (found == guides_.end()) continue;
    row.matcher = found->second.matcher;
    row.drawn = std::exchange(found->second.drawn, {});
  }
  const std::scoped_lock lock(mutex_);
  started_.push_back(*std::exchange(ordered_, std::nullopt));
  order_started_.notify_one();
}

std::vector<std::pair<RequestId, Error>> MaskBuilder::take_failures() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(failures_, {});
}

void MaskBuilder::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (order_started_.wait(lock, stop, [&] { return !started_.empty(); })) {
    Order order = std::move(started_.front());
    started_.pop_front();
    lock.unlock();
    order.masks.set_value(build(order.rows));
    order.rows.clear();
    lock.lock();
  }
}

std::vector<MaskWord> MaskBuilder::build(const std::vector<Guide>& rows) {
  constexpr MaskWord kAll = ~MaskWord{0};
  std::vector<MaskWord> masks(rows.size() * words_, kAll);
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::span<MaskWord> mask = std::span(masks).subspan(i * words_, words_);
    try {
      if (rows[i].matcher) rows[i].matcher->advance(rows[i].drawn, mask);
    } catch (const Error& error) {
      std::ranges::fill(mask, kAll);
      const std::scoped_lock lock(mutex_);
      failures_.emplace_back(rows[i].id, error);
    }
  }
  return masks;
}

}  // namespace shoal
