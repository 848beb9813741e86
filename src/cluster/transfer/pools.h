#pragma once

// Where a rank's KV cache is, in terms that a rank of another layout can use.

#include <span>
#include <string>
#include <vector>

#include "model/layers/cache.h"
#include "model/plan/plan.h"

namespace shoal::transfer {

// [layers, pages, entries, entry_bytes]
struct Pool {
  uint64_t address = 0;
  int64_t layers = 0;
  int64_t pages = 0;
  int64_t entries = 0;
  int64_t entry_bytes = 0;
  std::vector<EntryPart> parts;
  PageKind kind = PageKind::kFull;
  std::string key;  // Random bytes, without which it cannot be read.
  // One for each of `layers`. In any layout, the same id stands for the same array of the model.
  std::vector<int64_t> arrays;

  int64_t bytes() const { return layers * pages * entries * entry_bytes; }
  uint64_t address_of(int64_t layer, PageId page) const {
    return address + (layer * pages + static_cast<int64_t>(page)) * entries * entry_bytes;
  }
};

struct WorkerName {
  std::string machine;          // Its boot id.
  std::string address;          // UCX's.
  std::string network_address;  // The same without shared memory.
};

struct RemotePools {
  std::string worker;  // An encoded WorkerName.
  std::vector<Pool> pools;
};

// Without their keys.
std::vector<Pool> pools_of(const KvPools& kv);

// The same bytes of each entry of some pages.
struct Read {
  int64_t source = 0;  // In Pull::workers.
  Pool from;
  int64_t into = 0;  // One of the reader's pools.
  Range from_layers;
  int64_t into_layer = 0;  // Where the first of those goes.
  int64_t from_offset = 0;
  int64_t into_offset = 0;
  int64_t bytes = 0;
};

// One rank's share of moving some pages of one kind.
struct Pull {
  std::vector<std::string> workers;
  std::vector<Read> reads;
  std::vector<PageId> from_pages;
  std::vector<PageId> into_pages;

  int64_t bytes() const;
};

// Where `own` finds its entries among an attention group's ranks, of all stages. Of those that have
// the same, it takes the first from number `turn` on. Throws an Error if none has some part.
Pull plan_pull(const RemotePools& own, std::span<const RemotePools> group, int64_t turn,
               PageKind kind = PageKind::kFull);

}  // namespace shoal::transfer
