// Attention straight from the cache. Absorbed MLA is the case of one KV head whose value is the
// start of its key.

#include <algorithm>

#include "backend/cpu/attention_tile.h"

namespace shoal::cpu {
namespace {

// Fewer queries than this do not repay the packing of a tile.
constexpr int64_t kFewestQueryRows = 16;

struct CacheHeads {
  KvLayer cache;
  int64_t count;
  int64_t key_width;
  int64_t value_offset;  // From a head's key to its value.
};

// Collects tasks and runs them in parallel. A task takes a query block through all of its tiles,
// or through one tile, whose result is folded in afterwards.
class TaskQueue {
 public:
  TaskQueue(const Context& context, const TileAttention& attention, const CacheHeads& heads)
      : context_(context), attention_(attention), heads_(heads) {}

  void add_whole(const QueryBlock& block, const PageId* pages) { add({block, pages, 0, nullptr}); }

  void add_by_tile(const QueryBlock& block, const PageId* pages) {
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      result_rows_ = std::max(result_rows_, block.rows);
      add({block, pages, tile, &context_.scratch.results[results_++]});
    }
  }

  void flush() {
    const std::span<const Task> tasks(tasks_.data(), count_);
    context_.pool.for_each_uneven(std::ssize(tasks),
                                  [&](int64_t index, int worker) { run(tasks[index], worker); });
    context_.pool.for_each(result_rows_, [&](int64_t row, int /*worker*/) {
      for (const Task& task : tasks) {
        if (task.result == nullptr || row >= task.block.rows) continue;
        attention_.fold(task.block, row, task.tile, *task.result);
      }
    });
    count_ = 0;
    results_ = 0;
    result_rows_ = 0;
  }

 private:
  struct Task {
    QueryBlock block;
    const PageId* pages;
    int64_t tile;
    const TileResult* result;  // Null for a whole block.
  };

  void add(const Task& task) {
    tasks_[count_++] = task;
    if (count_ == tasks_.size() || results_ == context_.scratch.results.size()) flush();
  }

  void run(const Task& task, int worker) const {
    const QueryBlock& block = task.block;
    const TilePanels& panels = context_.scratch.workers[worker].tile;
    const auto pack = [&](int64_t tile) {
      const int64_t keys = block.keys_in(tile);
      const int64_t offset = block.first_head / block.group * heads_.key_width;
      attention_.pack(find_entries(heads_.cache, task.pages, tile, keys, offset), keys,
                      heads_.value_offset, panels);
    };
    attention_.stage_queries(block, worker);
    if (task.result != nullptr) {
      pack(task.tile);
      return attention_.attend(block, task.tile, panels, worker, *task.result);
    }
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      pack(tile);
      attention_.attend_and_fold(block, tile, panels, worker);
    }
  }

  const Context& context_;
  const TileAttention& attention_;
  const CacheHeads& heads_;
  std::array<Task, 1024> tasks_;
  size_t count_ = 0;
  size_t results_ = 0;
  int64_t result_rows_ = 0;
};

void zero_rows(View<float, 3> out, int64_t first, int64_t end) {
  for (int64_t t = first; t < end; ++t) {
    for (int64_t head = 0; head < out.shape[1]; ++head) {
      std::fill_n(out[t][head].data, out.shape[2], 0.0F);
    }
  }
}

template <class Op>
void attend(const Context& context, const Op& op, const CacheHeads& heads) {
  const std::span<const Sequence> sequences(op.sequences.rows.data, op.sequences.rows.shape[0]);
  const int64_t group = op.query.shape[1] / heads.count;

  // Work is counted in queries times tiles. No task should take more than half a thread's share.
  int64_t work = 0;
  for (const Sequence& sequence : sequences) {
    work += sequence.tokens * op.query.shape[1] * ceil_div(sequence.length, kTileKeys);
  }
  const int64_t threads = context.pool.threads();
  const int64_t task_limit = threads == 1 ? work : work / (2 * threads);
  const int64_t block_rows = std::clamp(task_limit, kFewestQueryRows, kQueryRows);

  const TileAttention attention(context, op.query, op.softmax_scale, op.out);
  TaskQueue queue(context, attention, heads);
  for (const Sequence& sequence : sequences) {
    if (sequence.length == 0) {
      zero_rows(op.out.template as<float>(), sequence.first_token,
                sequence.first_token + sequence.tokens);
      continue;
    }
    const PageId* pages = op.sequences.pages.data + sequence.first_page;
    const int64_t rows = sequence.tokens * group;
    for (int64_t head = 0; head < heads.count; ++head) {
      for (int64_t first = 0; first < rows; first += block_rows) {
        const QueryBlock block{.first_token = sequence.first_token,
                               .first_position = sequence.length - sequence.tokens,
                               .first_head = head * group,
                               .group = group,
                               .first_row = first,
                               .rows = std::min(block_rows, rows - first)};
        if (block.tiles() > 1 && block.rows * block.tiles() > task_limit) {
          queue.add_by_tile(block, pages);
        } else {
          queue.add_whole(block, pages);
        }
      }
    }
  }
  queue.flush();
}

}  // namespace

void CpuOps::run(const MlaDecode& op) { attend(context_, op, {op.cache, 1, op.cache.shape[2], 0}); }

void CpuOps::run(const GqaAttention& op) {
  const int64_t head_dim = op.query.shape[2];
  const int64_t key_values = op.cache.shape[2] / 2;
  attend(context_, op, {op.cache, key_values / head_dim, head_dim, key_values});
}

}  // namespace shoal::cpu
