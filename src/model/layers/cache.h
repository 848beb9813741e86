#pragma once

#include <string>
#include <vector>

#include "compute/ops/batch.h"
#include "compute/ops/fp8_cache.h"
#include "compute/ops/sizing.h"

namespace shoal {

// Bytes of a token's entry. On any rank of any layout, the same id stands for the same values.
struct EntryPart {
  int64_t id = 0;
  int64_t offset = 0;
  int64_t bytes = 0;

  bool operator==(const EntryPart&) const = default;
};

// How long cached state is held. Each kind has page ids of its own.
enum class PageKind {
  kFull,    // As long as its request.
  kWindow,  // While the page's positions are among the request's last StepLimits::window_tokens.
  kSlot,    // One for each running request. It and the next are in base/recurrent_state.h.
  kCheckpoint,  // While the prefix cache has room for it.
};

// State that a layer caches, as an array of [pages, entries, width].
struct CacheArray {
  std::string name;  // For messages: "the <name>'s type".
  DType type = DType::kF32;
  int64_t width = 0;
  std::vector<EntryPart> parts;  // Empty if every rank of an attention group has the same entry.
  PageKind kind = PageKind::kFull;
  // A page has an entry for every so many tokens. Or else it has a fixed number of them, which are
  // a recurrence's, as its op lays them out.
  int64_t tokens_per_entry = 1;
  int64_t states = 0;

  int64_t entries(int64_t page_size) const {
    return states > 0 ? states : page_size / tokens_per_entry;
  }

  bool operator==(const CacheArray&) const = default;
};

// Keys and values, in FP8 or in the back end's cache type.
inline CacheArray kv_array(const Fp8Entry& entry, const Workload& workload, const Sizing& sizing) {
  if (workload.fp8_cache) return {"cache", DType::kFp8, entry.bytes()};
  return {"cache", sizing.cache_type(), entry.values()};
}

// The layers that declare equal arrays share one allocation.
struct CachePool {
  CacheArray array;
  std::vector<int64_t> layers;  // Rising.
  Activations<3> memory;        // [layers * pages of its kind, entries, width]
  std::vector<int64_t> places;  // Of each among its layer's arrays.
  // With split KV, `layers` are those whose home is this rank. Its allocation then has room for as
  // many as any rank has, and for one more into which it borrows.
  bool is_split = false;
  int64_t allocated_layers = std::ssize(layers);
  bool holds_experts = false;  // It is KvPools::experts, and counts as the stage's first layer's.
};

// One array of full pages of a layer that has a home.
struct LentArray {
  Activations<3> own;  // Null on the other ranks.
  Activations<3> borrowed;
};

// One page id indexes every array of its kind. Page 0 is the reserved one.
struct KvPools {
  std::vector<CachePool> pools;
  std::vector<std::vector<Activations<3>>> layers;  // Each one's arrays, as it declared them.
  View<TokenId, 2> tokens;                          // [pages, page_size]
  // [pages * page_size, the stage's layers, top_k] or null. Layers with no experts have zeros.
  View<int32_t, 3> experts;
  std::vector<std::vector<LentArray>>
      lent;  // By layer. Away from its home, `layers` has these too.
};

}  // namespace shoal
