#pragma once

#include "compute/conformance/rig.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::conformance {

// The last `tokens` positions of a sequence of `length`.
struct Chunk {
  int32_t tokens = 1;
  int32_t length = 0;
};

inline constexpr Chunk kPadding{1, 0};

// A step's sequences on shuffled pages, with unused pages and wild page ids between them.
struct Batch {
  // `capacity` is the least number of pages, and of entries in the page list.
  Batch(const std::vector<Chunk>& chunks, int64_t tokens_per_page, int64_t capacity = 0);

  int64_t rows() const { return std::ssize(tokens); }
  int64_t slot(int64_t sequence, int64_t position) const;
  int64_t first_key(const Sequence& sequence) const;
  Workload workload() const;
  Sequences place(Rig& rig) const;
  // The same pages as a cache of pooled entries sees them: lengths and positions count entries.
  Batch pooled(int64_t ratio) const;

  // [rows, width], with NaN in the rows of padding.
  std::vector<float> random_rows(Random& random, int64_t width) const;
  // [pages, page_size, width], with NaN wherever no sequence has a key.
  std::vector<float> random_cache(Random& random, int64_t width) const;
  RopeTable random_rope(Rig& rig, Random& random, int64_t width) const;
  // As IndexSelect leaves it.
  View<int32_t, 2> random_selection(Rig& rig, Random& random, int64_t top_k) const;
  // `entry` gives the cache's shape, whether or not it is FP8.
  KvLayer place_cache(Rig& rig, const Fp8Entry& entry, bool fp8,
                      std::span<const float> values = {}) const;

  int64_t page_size;
  int64_t pages = 0;
  int64_t state_slots;  // Each sequence has one, and some are unused.
  std::vector<StepToken> tokens;
  std::vector<Sequence> sequences;
  std::vector<PageId> page_list;
  int64_t window_tokens = 0;  // Above 0, a sequence has keys only from first_key() on.
};

// A batch that also has window pages. Those wholly before a sequence's window have wild ids.
struct WindowBatch : Batch {
  WindowBatch(const std::vector<Chunk>& chunks, int64_t tokens_per_page, int64_t window_size,
              int64_t capacity = 0);

  Sequences place_with_window(Rig& rig) const;
  // Some of the first sequence's tokens, as a call of their own.
  Sequences place_part(Rig& rig, int64_t first, int64_t count) const;

  Batch window;  // The same sequences, on their window pages.
};

// A chunk of a request that has recurrent state.
struct Turn {
  Chunk chunk;
  int32_t from = 0;  // See StateSpan.
  int32_t drafts = 0;
  bool resumes = false;  // From a checkpoint.
};

// Each sequence settles as far as it may. Two in three of the pages that it ends get a checkpoint,
// and its other pages have wild ids.
struct StateBatch : Batch {
  StateBatch(const std::vector<Turn>& turns, int64_t tokens_per_page, int64_t capacity = 0);

  Sequences place_with_state(Rig& rig) const;

  int64_t checkpoints = 2;
  std::vector<PageId> checkpoint_list;
};

}  // namespace shoal::conformance
