#pragma once

#include <array>

#include "backend/cpu/cpu_ops.h"
#include "ops/fp8_cache.h"

namespace shoal::cpu {

// Where each key of a tile starts.
using TileRows = std::array<const BF16*, kTileKeys>;

// The keys of a query: a sequence's positions in order, or those in `selected` if it is not null.
struct KeyList {
  const PageId* pages = nullptr;
  const int32_t* selected = nullptr;
};

// Finds a KV head's keys and values as BF16, in the cache or widened from it.
class CacheReader {
 public:
  // `entry` gives the cache's shape, whether or not it is FP8.
  CacheReader(const Context& context, const KvLayer& cache, const Fp8Entry& entry)
      : context_(context), cache_(cache), entry_(entry) {}

  int64_t heads() const { return is_latent() ? 1 : entry_.vectors / 2; }
  // From a key to its value. MLA's value is the start of its key.
  int64_t value_offset() const;
  // The first `count` keys of a tile. They stay valid until the worker's next call.
  TileRows find(const KeyList& keys, int64_t tile, int64_t count, int64_t head, int worker) const;

 private:
  bool is_latent() const { return entry_.vectors == 1; }
  void widen(const std::byte* entry, int64_t vector, BF16* out) const;

  const Context& context_;
  KvLayer cache_;
  Fp8Entry entry_;
};

}  // namespace shoal::cpu
