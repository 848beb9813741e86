// Attention straight from the cache. Absorbed MLA is the case of one KV head whose value is the
// start of its key. When it is sparse, each token is a sequence of its own, of the chosen keys.

#include <algorithm>

#include "backend/cpu/attention_tile.h"

namespace shoal::cpu {
namespace {

// Fewer queries than this do not repay the packing of a tile.
constexpr int64_t kFewestQueryRows = 16;

// Collects tasks and runs them in parallel. A task takes a query block through all of its tiles,
// or through one tile, whose result is folded in afterwards.
class TaskQueue {
 public:
  TaskQueue(const Context& context, const TileAttention& attention, const CacheReader& cache)
      : context_(context), attention_(attention), cache_(cache) {}

  void add_whole(const QueryBlock& block, const KeyList& keys) { add({block, keys, 0, nullptr}); }

  void add_by_tile(const QueryBlock& block, const KeyList& keys) {
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      result_rows_ = std::max(result_rows_, block.rows);
      add({block, keys, tile, &context_.scratch.results[results_++]});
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
    KeyList keys;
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
      attention_.pack(cache_.find(task.keys, tile, keys, block.first_head / block.group, worker),
                      keys, cache_.value_offset(), panels);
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
  const CacheReader& cache_;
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
void attend(const Context& context, const Op& op, const CacheReader& cache,
            View<const int32_t, 2> selected = {}) {
  const std::span<const Sequence> sequences(op.sequences.rows.data, op.sequences.rows.shape[0]);
  const int64_t group = op.query.shape[1] / cache.heads();
  const auto keys_of = [&](int64_t length) {
    return selected.data == nullptr ? length : std::min(length, selected.shape[1]);
  };

  // Work is counted in queries times tiles. No task should take more than half a thread's share.
  int64_t work = 0;
  for (const Sequence& sequence : sequences) {
    work += sequence.tokens * op.query.shape[1] * ceil_div(keys_of(sequence.length), kTileKeys);
  }
  const int64_t threads = context.pool.threads();
  const int64_t task_limit = threads == 1 ? work : work / (2 * threads);
  const int64_t block_rows = std::clamp(task_limit, kFewestQueryRows, kQueryRows);

  const TileAttention attention(context, op.query, op.softmax_scale, op.out);
  TaskQueue queue(context, attention, cache);
  const auto add = [&](int64_t first_token, int64_t tokens, int64_t length, const KeyList& keys) {
    for (int64_t head = 0; head < cache.heads(); ++head) {
      for (int64_t first = 0; first < tokens * group; first += block_rows) {
        const QueryBlock block{.first_token = first_token,
                               .first_position = length - tokens,
                               .first_head = head * group,
                               .group = group,
                               .first_row = first,
                               .rows = std::min(block_rows, tokens * group - first)};
        if (block.tiles() > 1 && block.rows * block.tiles() > task_limit) {
          queue.add_by_tile(block, keys);
        } else {
          queue.add_whole(block, keys);
        }
      }
    }
  };
  for (const auto& [first_token, tokens, length, first_page] : sequences) {
    const PageId* pages = op.sequences.pages.data + first_page;
    if (length == 0) {
      zero_rows(op.out.template as<float>(), first_token, first_token + tokens);
    } else if (selected.data == nullptr) {
      add(first_token, tokens, length, {pages});
    } else {
      for (int64_t t = 0; t < tokens; ++t) {
        add(first_token + t, 1, keys_of(length - tokens + t + 1),
            {pages, selected[first_token + t].data});
      }
    }
  }
  queue.flush();
}

}  // namespace

void CpuOps::run(const MlaDecode& op) {
  const int64_t latent = op.out.shape[2];
  attend(context_, op, {context_, op.cache, Fp8Entry::mla(latent, op.query.shape[2] - latent)},
         op.selected);
}

void CpuOps::run(const GqaAttention& op) {
  const int64_t width = op.query.shape[2];
  attend(context_, op, {context_, op.cache, Fp8Entry::gqa(kv_heads_of(op.cache, width), width)});
}

}  // namespace shoal::cpu
