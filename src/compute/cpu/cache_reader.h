#pragma once

#include <array>

#include "compute/cpu/cpu_ops.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::cpu {

// Where each key of a tile starts.
using TileRows = std::array<const BF16*, kTileKeys>;

// Where a tile's entries are in the cache.
struct TileEntries {
  std::array<const std::byte*, kTileKeys> starts;
  int64_t count = 0;
  int64_t bytes = 0;  // Of each.

  // Up to `most` entries from `first`, as far as they follow each other in memory.
  std::span<const std::byte> adjacent(int64_t first, int64_t most) const;
};

// The keys of a query: a sequence's positions in order, or those in `selected` if it is not null.
// With a window, its positions come before those.
struct KeyList {
  const PageId* pages = nullptr;
  const int32_t* selected = nullptr;
  const PageId* window_pages = nullptr;
  int64_t window_start = 0;
  int64_t window_keys = 0;
  // If set, `selected` holds groups, and these say whose they are.
  const MlaDecode* grouped = nullptr;
  int64_t row = 0;
  int64_t position = 0;

  int64_t position_of(int64_t key) const {
    if (grouped != nullptr) return grouped->selected_key(row, position, key);
    return selected != nullptr ? selected[key] : key;
  }
};

// Finds a KV head's keys and values as BF16, in the cache or widened from it.
class CacheReader {
 public:
  // `entry` gives the cache's shape, whether or not it is FP8. A window has the same type and
  // shape.
  CacheReader(const Context& context, const KvLayer& cache, const Fp8Entry& entry,
              const KvLayer& window = {})
      : context_(context), cache_(cache), window_(window), entry_(entry) {}

  int64_t heads() const { return is_latent() ? 1 : entry_.vectors / 2; }
  // From a key to its value. MLA's value is the start of its key.
  int64_t value_offset() const;
  // The first `count` keys of a tile. They stay valid until the worker's next call.
  TileRows find(const KeyList& keys, int64_t tile, int64_t count, int64_t head, int worker) const;
  // Those keys' entries, to fetch early. It has none for one head of several, or for chosen keys.
  TileEntries upcoming(const KeyList& keys, int64_t tile, int64_t count) const;

 private:
  bool is_latent() const { return entry_.vectors == 1; }
  TileEntries find_entries(const KeyList& keys, int64_t tile, int64_t count) const;
  void widen(const std::byte* entry, int64_t vector, BF16* out) const;

  const Context& context_;
  KvLayer cache_;
  KvLayer window_;
  Fp8Entry entry_;
};

}  // namespace shoal::cpu
