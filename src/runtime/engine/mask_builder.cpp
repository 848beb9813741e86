#include "runtime/engine/mask_builder.h"

#include <algorithm>
#include <utility>

#include "base/thread_name.h"
#include "base/thread_time.h"

namespace shoal {
namespace {

// A step's masks get this much CPU time each, and the spare on top. Ordinary ones take about half.
constexpr double kStepSecondsPerMask = 0.25e-3;
constexpr double kStepSpareSeconds = 10e-3;
constexpr double kQuickMaskSeconds = kStepSpareSeconds / 2;
constexpr int kMostQuickMasksNeeded = 16;
// After this many of a request's choices are late in a step, the rest are not tried.
constexpr int kLateSiblings = 2;
constexpr MaskWord kAllTokens = ~MaskWord{0};

}  // namespace

MaskBuilder::MaskBuilder(int64_t vocab, FairWorkers& slow_workers,
                         std::function<void()> on_paced_mask)
    : words_(mask_words(vocab)),
      slow_workers_(slow_workers),
      on_paced_mask_(std::move(on_paced_mask)),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void MaskBuilder::add(RequestId id, std::shared_ptr<GrammarMatcher> matcher,
                      FairWorkers::QueuePtr queue, std::span<const TokenId> resumed) {
  guides_.emplace(id,
                  Guide{std::move(matcher), std::move(queue), {resumed.begin(), resumed.end()}});
}

void MaskBuilder::take_tokens(RequestId id, std::span<const TokenId> drawn) {
  const auto found = guides_.find(id);
  if (found == guides_.end() || drawn.empty()) return;
  Guide& guide = found->second;
  guide.drawn.insert(guide.drawn.end(), drawn.begin(), drawn.end());
  guide.tokens += std::ssize(drawn);
  if (!guide.is_paced) return;
  SHOAL_CHECK(guide.ready != nullptr, "a paced request drew with no mask");
  guide.ready.reset();
  if (guide.quick_masks < guide.quick_masks_needed) {
    pace(id, guide);
  } else {
    guide.is_paced = false;
    limits_.push_back({id, std::nullopt});
  }
}

void MaskBuilder::remove(RequestId id) {
  if (const auto node = guides_.extract(id)) node.mapped().matcher->abandon();
}

void MaskBuilder::pace(RequestId id, Guide& guide) {
  limits_.push_back({id, guide.tokens});
  slow_workers_.post(guide.queue,
                     [this, id, matcher = guide.matcher, drawn = std::exchange(guide.drawn, {})] {
                       build_paced(id, *matcher, drawn);
                     });
}

void MaskBuilder::build_paced(RequestId id, GrammarMatcher& matcher,
                              std::span<const TokenId> drawn) {
  const double began = thread_seconds();
  try {
    const auto mask = std::make_shared<std::vector<MaskWord>>(words_);
    if (!matcher.advance(drawn, *mask)) return;  // Its request has ended.
    const std::scoped_lock lock(mutex_);
    paced_masks_.push_back({id, mask, thread_seconds() - began});
  } catch (const Error& error) {
    const std::scoped_lock lock(mutex_);
    failures_.emplace_back(id, error);
  }
  on_paced_mask_();
}

std::vector<LimitOutput> MaskBuilder::take_limits() {
  const std::scoped_lock lock(mutex_);
  for (PacedMask& built : std::exchange(paced_masks_, {})) {
    const auto found = guides_.find(built.id);
    if (found == guides_.end()) continue;
    Guide& guide = found->second;
    guide.ready = std::move(built.mask);
    guide.quick_masks = built.seconds < kQuickMaskSeconds ? guide.quick_masks + 1 : 0;
    limits_.push_back({built.id, guide.tokens + 1});
  }
  return std::exchange(limits_, {});
}

void MaskBuilder::order(StepPlan& step) {
  std::vector<Row> rows;
  size_t masks = 0;
  for (size_t i = 0; i < step.rows.size(); ++i) {
    StepRow& row = step.rows[i];
    row.masked = row.samples && guides_.contains(row.owner);
    if (!row.masked) continue;
    rows.push_back({.id = row.owner, .index = i, .first_mask = masks, .drafts = row.drafts});
    masks += row.draws();
  }
  if (rows.empty()) return;
  ordered_.push_back({.step = step.id, .rows = std::move(rows), .mask_count = masks});
  step.masks = ordered_.back().masks.get_future();
}

void MaskBuilder::start(StepId last) {
  for (; !ordered_.empty() && ordered_.front().step <= last; ordered_.pop_front())
    start(std::move(ordered_.front()));
}

void MaskBuilder::start(Order order) {
  const std::scoped_lock lock(mutex_);
  for (Row& row : order.rows) {
    const auto found = guides_.find(row.id);
    if (found == guides_.end()) continue;
    Guide& guide = found->second;
    if (!guide.is_paced) {
      row.matcher = guide.matcher;
      row.drawn = std::exchange(guide.drawn, {});
      row.seconds = guide.seconds;
      row.siblings = guide.queue.get();
    } else if (guide.ready && row.drafts.empty()) {
      row.ready = guide.ready;
    } else {  // It was planned before the request was paced.
      late_.push_back({row.id});
    }
  }
  started_.push_back(std::move(order));
  order_started_.notify_one();
}

void MaskBuilder::forget_steps() {
  for (Order& order : ordered_) order.rows.clear();
  start();
}

std::vector<std::pair<RequestId, Error>> MaskBuilder::take_failures() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(failures_, {});
}

std::vector<DiscardDraws> MaskBuilder::take_late() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id] : late_) {
    const auto found = guides_.find(id);
    if (found == guides_.end() || found->second.is_paced) continue;
    Guide& guide = found->second;
    guide.is_paced = true;
    guide.quick_masks = 0;
    guide.quick_masks_needed = std::clamp(2 * guide.quick_masks_needed, 1, kMostQuickMasksNeeded);
    pace(id, guide);
  }
  return std::exchange(late_, {});
}

void MaskBuilder::cut_at_dead_ends(StepResult& result) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [step, index, sound_draws] : dead_ends_) {
    if (step != result.id) continue;
    RowResult& row = result.rows[index];
    row.tokens.resize(std::min(row.tokens.size(), sound_draws));
    row.scores.resize(std::min(row.scores.size(), sound_draws));
  }
  std::erase_if(dead_ends_, [&](const DeadEnd& end) { return end.step <= result.id; });
}

void MaskBuilder::serve(const std::stop_token& stop) {
  name_thread("mask builder");
  std::unique_lock lock(mutex_);
  while (order_started_.wait(lock, stop, [&] { return !started_.empty(); })) {
    Order order = std::move(started_.front());
    started_.pop_front();
    lock.unlock();
    order.masks.set_value(build(order));
    order.rows.clear();
    lock.lock();
  }
}

// The rows that were quickest last time go first, so the slowest are the ones that run out of time.
std::vector<MaskWord> MaskBuilder::build(Order& order) {
  std::vector<MaskWord> masks(order.mask_count * words_, kAllTokens);
  std::ranges::stable_sort(order.rows, {},
                           [](const Row& row) { return row.seconds ? *row.seconds : 0; });
  std::map<const void*, int> late_siblings;
  double spare = kStepSpareSeconds;
  for (const Row& row : order.rows) {
    const size_t draws = 1 + row.drafts.size();
    const std::span<MaskWord> own =
        std::span(masks).subspan(row.first_mask * words_, draws * words_);
    if (row.ready) std::ranges::copy(*row.ready, own.begin());
    if (!row.matcher) continue;

    int& late = late_siblings[row.siblings];
    const bool is_tried = late < kLateSiblings;
    const double allowed = spare + kStepSecondsPerMask * static_cast<double>(draws);
    const double began = thread_seconds();
    const bool done = build_row(order.step, row, own, is_tried ? began + allowed : 0);
    if (is_tried) *row.seconds = thread_seconds() - began;
    if (done && *row.seconds <= allowed) {
      spare = allowed - *row.seconds;
      continue;
    }
    if (is_tried) spare /= 2;  // It used all, but the rows after it are not to blame.
    ++late;
    std::ranges::fill(own, kAllTokens);
    const std::scoped_lock lock(mutex_);
    late_.push_back({row.id});
  }
  return masks;
}

// False if it gave up.
bool MaskBuilder::build_row(StepId step, const Row& row, std::span<MaskWord> masks, double until) {
  try {
    if (!row.matcher->advance(row.drawn, masks.first(words_), until)) return false;
    const std::optional<size_t> sound_draws = row.matcher->look_ahead(row.drafts, masks, until);
    if (sound_draws && *sound_draws <= row.drafts.size()) {
      const std::scoped_lock lock(mutex_);
      dead_ends_.push_back({step, row.index, *sound_draws});
    }
    return sound_draws.has_value();
  } catch (const Error& error) {
    std::ranges::fill(masks, kAllTokens);
    const std::scoped_lock lock(mutex_);
    failures_.emplace_back(row.id, error);
    return true;
  }
}

}  // namespace shoal
