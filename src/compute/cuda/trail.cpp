#include "compute/cuda/trail.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace shoal::cuda {

std::string OpLabel::text() const {
  return fmt::format(fmt::runtime(format), numbers[0], numbers[1], numbers[2]);
}

int64_t Trail::begin(bool in_graph) {
  const std::scoped_lock lock(mutex_);
  open_ = in_graph ? &captured_.emplace_back() : &recent_[++begun_ % kRecent];
  open_->clear();
  return in_graph ? -std::ssize(captured_) : begun_;
}

void Trail::add(const OpLabel& op) {
  const std::scoped_lock lock(mutex_);
  open_->push_back(op);
}

std::string Trail::describe(int64_t stretch) const {
  const std::scoped_lock lock(mutex_);
  if (stretch == 0 || stretch > begun_ || -stretch > std::ssize(captured_)) return {};
  if (stretch > 0 && stretch <= begun_ - kRecent) return {};
  const Stretch& ops = stretch > 0 ? recent_[stretch % kRecent] : captured_[-stretch - 1];
  if (ops.empty()) return {};
  const std::string place = ops[0].layer == OpLabel::kNoLayer
                                ? "before any layer's cache write"
                                : fmt::format("at or after layer {}'s cache write", ops[0].layer);
  std::vector<std::string> texts;
  for (const OpLabel& op : ops) {
    if (std::ranges::count(texts, op.text()) == 0) texts.push_back(op.text());
  }
  if (texts.size() == 1) return fmt::format("the last op to start was {}, {}", texts[0], place);
  return fmt::format(
      "the last op to start, {}, was one of these (--disable-dependent-launch tells which): {}",
      place, fmt::join(texts, ", "));
}

}  // namespace shoal::cuda
