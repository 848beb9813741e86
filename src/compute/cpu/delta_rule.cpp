// The delta rule, a block at a time. A task takes one head through one sequence. The columns of a
// state need nothing of each other, so with few heads it takes only some of them.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace shoal::cpu {
namespace {

constexpr int64_t kFewestStateColumns = 32;

// Strong decays make many subnormal numbers, which x86 takes far longer over. While this lives they
// count as zero.
class NoSubnormals {
#ifdef __x86_64__
 public:
  NoSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  NoSubnormals(const NoSubnormals&) = delete;
  NoSubnormals& operator=(const NoSubnormals&) = delete;
  ~NoSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#endif
};

void fetch(View<const float, 1> values) {
  constexpr int64_t kLineFloats = 16;
  for (int64_t i = 0; i < values.shape[0]; i += kLineFloats) __builtin_prefetch(&values[i], 0, 2);
}

class DeltaHead {
 public:
  DeltaHead(const Kernels& kernels, const DeltaRule& op, const Sequence& sequence, int64_t head)
      : kernels_(kernels), op_(op), sequence_(sequence), head_(head) {}

  // With only some of the columns it leaves the log's keys and decays as they were, since the tasks
  // of the others may still have to read them.
  void run(int64_t column, int64_t columns, const DeltaScratch& scratch) const {
    if (sequence_.length == 0) {
      for (int64_t t = 0; t < sequence_.tokens; ++t)
        std::fill_n(&op_.out.as<float>()[sequence_.first_token + t][head_][column], columns, 0.0F);
      return;
    }
    const auto state_at = [&](float* first) {
      return View<float, 2>(first, {key_width_, value_width_}).slice(1, column, columns);
    };
    const auto state_in = [&](View<float, 3> states, PageId id) {
      return state_at(states[static_cast<int64_t>(id)][head_].data);
    };
    const View<float, 2> slot = state_in(op_.slots, span_.slot);
    const View<float, 2> passing = state_at(scratch.state.data());
    DeltaBlock block{.state = slot, .has_channel_decays = op_.decays.shape[2] > 1};
    if (span_.checkpoint != kReservedPage) {
      block.state = state_in(op_.checkpoints, span_.checkpoint);
      if (span_.to == span_.from) copy(block.state, slot);
    } else if (span_.from == 0) {
      std::fill_n(scratch.state.data(), key_width_ * value_width_, 0.0F);
      block.state = passing;
    }

    for (int64_t start = span_.from; start < sequence_.length; start += kStateBlock) {
      block.is_cold = start == span_.from;
      take_in(start, column, scratch, block);
      const int64_t end = start + kStateBlock;
      if (end > sequence_.length) break;
      const PageId checkpoint =
          end > first_ ? op_.sequences.checkpoint_after(sequence_, end - 1) : kReservedPage;
      if (end == sequence_.length && end != span_.to && checkpoint == kReservedPage) break;
      const View<float, 2> next = end == span_.to ? slot : passing;
      kernels_.close_block(block, scratch.factors.data(), next.data);
      block.state = next;
      if (checkpoint != kReservedPage) copy(next, state_in(op_.checkpoints, checkpoint));
    }
  }

  void log_keys_and_decays() const {
    for (int64_t p = std::max<int64_t>(first_, span_.to); p < sequence_.length; ++p)
      write_key_and_decay(row_of(p), logged(p));
  }

 private:
  // Points `block` at the entries from `start` on, and takes the sequence's tokens among them.
  void take_in(int64_t start, int64_t column, const DeltaScratch& scratch,
               DeltaBlock& block) const {
    std::array<DeltaToken, kStateBlock> tokens;
    int64_t count = 0;
    const int64_t rows = std::min(kStateBlock, sequence_.length - start);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t position = start + i;
      const bool is_new = position >= first_;
      float* passing = &scratch.entries[i * op_.log_width()];
      float* kept = is_new && position < span_.to ? passing : logged(position);
      float* entry = is_new && block.state.shape[1] < value_width_ ? passing : kept;
      block.entries[i] = {entry, kept + key_width_ + column, entry + key_width_ + value_width_};
      // The thread most often takes the next head next, whose entry follows this one.
      if (kept != passing) fetch({kept + op_.log_width(), {op_.log_width()}});
      if (!is_new) continue;
      const int64_t row = row_of(position);
      if (position + kStateBlock < sequence_.length)
        fetch_token(row + kStateBlock, column, block.state.shape[1]);
      write_key_and_decay(row, entry);
      const float* query = op_.query.as<float>()[row][key_head_].data;
      tokens[count++] = {query, unit_scale(query) / std::sqrt(static_cast<float>(key_width_)),
                         sigmoid(op_.strengths[row][head_]),
                         &op_.value.as<float>()[row][head_][column],
                         &op_.out.as<float>()[row][head_][column]};
    }
    if (count == 0) return;
    kernels_.extend_block(block, rows - count, std::span(tokens).first(count),
                          scratch.factors.data());
  }

  void write_key_and_decay(int64_t row, float* entry) const {
    const float* key = op_.key.as<float>()[row][key_head_].data;
    kernels_.scale(key, unit_scale(key), key_width_, entry);
    const int64_t decays = op_.decays.shape[2];
    float* decay = entry + key_width_ + value_width_;
    if (op_.lower_bound < 0) {
      return kernels_.bounded_decays(op_.decays[row][head_].data, &op_.bias[head_ * decays], rate_,
                                     op_.lower_bound, decays, decay);
    }
    const float x = op_.decays[row][head_][0] + op_.bias[head_];
    *decay = std::exp(-rate_ * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)))));
  }

  // A head's parts of two rows lie too far apart for the processor to foresee.
  void fetch_token(int64_t row, int64_t column, int64_t columns) const {
    fetch(op_.query.as<float>()[row][key_head_]);
    fetch(op_.key.as<float>()[row][key_head_]);
    fetch(op_.decays[row][head_]);
    fetch(op_.value.as<float>()[row][head_].rows(column, columns));
    fetch(op_.out.as<float>()[row][head_].rows(column, columns));
  }

  float unit_scale(const float* vector) const {
    return 1 / std::sqrt(kernels_.sum_of_squares(vector, key_width_) + 1e-6F);
  }
  int64_t row_of(int64_t position) const { return sequence_.first_token + position - first_; }
  float* logged(int64_t position) const {
    return &op_.logs[static_cast<int64_t>(span_.slot)][position % kLoggedPositions]
                    [head_ * op_.log_width()];
  }
  static void copy(View<const float, 2> from, View<float, 2> to) {
    for (int64_t i = 0; i < from.shape[0]; ++i)
      std::copy_n(from[i].data, from.shape[1], to[i].data);
  }

  const Kernels& kernels_;
  const DeltaRule& op_;
  const Sequence& sequence_;
  int64_t head_;
  const StateSpan& span_ = sequence_.state;
  int64_t first_ = sequence_.length - sequence_.tokens;
  int64_t key_head_ = head_ * op_.key.shape[1] / op_.value.shape[1];
  int64_t key_width_ = op_.key.shape[2];
  int64_t value_width_ = op_.value.shape[2];
  float rate_ = std::exp(op_.log_rates[head_]);
};

}  // namespace

void CpuOps::run(const DeltaRule& op) {
  const auto [tokens, heads, width] = op.value.shape;
  const DeltaScratch& room = context_.scratch.workers[0].delta;
  SHOAL_CHECK(op.slots.shape[2] <= std::ssize(room.state) &&
                  kStateBlock * op.log_width() <= std::ssize(room.entries),
              "a state of {} x {} exceeds the reserved workload", op.key.shape[2], width);
  ThreadPool& pool = context_.pool;
  // No task should be more than a thread's share.
  const int64_t share = width * tokens * heads / (op.sequences.max_tokens * pool.threads());
  const int64_t columns =
      share >= width ? width
                     : std::max<int64_t>(share / kFewestStateColumns, 1) * kFewestStateColumns;
  const int64_t parts = ceil_div(width, columns);
  const int64_t count = op.sequences.rows.shape[0] * heads;
  const auto head_of = [&](int64_t index) {
    return DeltaHead(context_.kernels, op, op.sequences.rows[index / heads], index % heads);
  };
  const auto task = [&](int64_t index, int worker) {
    [[maybe_unused]] const NoSubnormals mode;
    const int64_t column = index % parts * columns;
    head_of(index / parts)
        .run(column, std::min(columns, width - column), context_.scratch.workers[worker].delta);
  };
  if (op.sequences.max_tokens <= kMostOpenTokens) {
    pool.for_each(count * parts, task);
  } else {
    pool.for_each_uneven(count * parts, task);
  }
  if (parts == 1) return;
  pool.for_each(count, [&](int64_t index, int /*worker*/) {
    [[maybe_unused]] const NoSubnormals mode;
    if (op.sequences.rows[index / heads].length > 0) head_of(index).log_keys_and_decays();
  });
}

}  // namespace shoal::cpu
