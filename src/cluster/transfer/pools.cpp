#include "cluster/transfer/pools.h"

#include <algorithm>
#include <unordered_map>

namespace shoal::transfer {
namespace {

constexpr int64_t kTokensArray = -1;
constexpr int64_t kExpertsArray = -2;
constexpr int64_t kMostArraysOfALayer = 16;

// `memory` is [arrays * pages, entries, width].
Pool pool_of(const ConstActivations<3>& memory, std::vector<int64_t> arrays,
             const CacheArray& array = {}) {
  const auto [all_pages, entries, width] = memory.shape;
  const int64_t bytes = width * size_of(memory.type);
  return {.address = reinterpret_cast<uint64_t>(memory.data),
          .layers = std::ssize(arrays),
          .pages = all_pages / std::ssize(arrays),
          .entries = entries,
          .entry_bytes = bytes,
          .parts = array.parts.empty() ? std::vector<EntryPart>{{0, 0, bytes}} : array.parts,
          .kind = array.kind,
          .arrays = std::move(arrays)};
}

// Each layer is a part of the entry, since the other side's stages may have other layers.
Pool experts_pool(const CachePool& cache, int64_t layers) {
  Pool pool = pool_of(cache.memory, {kExpertsArray});
  const int64_t bytes = pool.entry_bytes / layers;
  pool.parts.clear();
  for (int64_t i = 0; i < layers; ++i)
    pool.parts.push_back({cache.layers[0] + i, i * bytes, bytes});
  return pool;
}

// One array of one of the other side's ranks.
struct Holder {
  const RemotePools* rank;
  const Pool* pool;
  int64_t layer;
};

class PullPlanner {
 public:
  PullPlanner(std::span<const RemotePools> group, int64_t turn) {
    for (size_t i = 0; i < group.size(); ++i) {
      const RemotePools& rank = group[(turn + i) % group.size()];
      for (const Pool& pool : rank.pools) {
        for (int64_t layer = 0; layer < std::min(pool.layers, std::ssize(pool.arrays)); ++layer)
          holders_[pool.arrays[layer]].push_back({&rank, &pool, layer});
      }
    }
  }

  // From one rank if any has the same entries, and else part by part.
  void add(const Pool& mine, int64_t into, int64_t layer) {
    std::vector<Holder> holders = holders_[mine.arrays[layer]];
    std::erase_if(holders, [&](const Holder& holder) {
      return holder.pool->kind != mine.kind || holder.pool->entries != mine.entries;
    });
    const auto whole = std::ranges::find_if(holders, [&](const Holder& holder) {
      return holder.pool->parts == mine.parts && holder.pool->entry_bytes == mine.entry_bytes;
    });
    if (whole != holders.end())
      return add(*whole, {.into = into, .into_layer = layer, .bytes = mine.entry_bytes});
    for (const EntryPart& part : mine.parts)
      add(holders, part, {.into = into, .into_layer = layer});
  }

  // Joins the reads that differ only in their consecutive layers.
  Pull finish() && {
    const auto key = [](const Read& read) {
      return std::tuple(read.into, read.source, read.from.address, read.from_offset,
                        read.into_offset, read.bytes);
    };
    std::vector<Read> single = std::exchange(pull_.reads, {});
    std::ranges::stable_sort(single, {}, key);
    for (Read& read : single) {
      Read* last = pull_.reads.empty() ? nullptr : &pull_.reads.back();
      if (last != nullptr && key(*last) == key(read) &&
          last->from_layers.first + last->from_layers.count == read.from_layers.first &&
          last->into_layer + last->from_layers.count == read.into_layer) {
        ++last->from_layers.count;
      } else {
        pull_.reads.push_back(std::move(read));
      }
    }
    return std::move(pull_);
  }

 private:
  void add(std::span<const Holder> holders, const EntryPart& part, Read read) {
    for (const Holder& holder : holders) {
      const auto same = std::ranges::find(holder.pool->parts, part.id, &EntryPart::id);
      if (same == holder.pool->parts.end() || same->bytes != part.bytes) continue;
      read.from_offset = same->offset;
      read.into_offset = part.offset;
      read.bytes = part.bytes;
      return add(holder, std::move(read));
    }
    throw failure("no rank of the prefill server holds part of this one's cache");
  }

  void add(const Holder& holder, Read read) {
    const Pool& theirs = *holder.pool;
    read.source = std::ranges::find(pull_.workers, holder.rank->worker) - pull_.workers.begin();
    if (read.source == std::ssize(pull_.workers)) pull_.workers.push_back(holder.rank->worker);
    Read* last = pull_.reads.empty() ? nullptr : &pull_.reads.back();
    if (last != nullptr && last->into == read.into && last->into_layer == read.into_layer &&
        last->source == read.source && last->from_offset + last->bytes == read.from_offset &&
        last->into_offset + last->bytes == read.into_offset) {
      last->bytes += read.bytes;
      return;
    }
    read.from = {theirs.address, theirs.layers,      theirs.pages,
                 theirs.entries, theirs.entry_bytes, {},
                 theirs.kind,    theirs.key};
    read.from_layers = {holder.layer, 1};
    pull_.reads.push_back(std::move(read));
  }

  std::unordered_map<int64_t, std::vector<Holder>> holders_;  // By array, in their turns.
  Pull pull_;
};

}  // namespace

std::vector<Pool> pools_of(const KvPools& kv) {
  const auto [full_pages, page_size] = kv.tokens.shape;
  static_assert(sizeof(TokenId) == size_of(DType::kF32));
  std::vector<Pool> pools{pool_of(
      {reinterpret_cast<const std::byte*>(kv.tokens.data), DType::kF32, {full_pages, page_size, 1}},
      {kTokensArray})};
  for (const CachePool& cache : kv.pools) {
    // A decode server has no use for checkpoints.
    if (cache.array.kind == PageKind::kCheckpoint || cache.layers.empty()) continue;
    if (cache.holds_experts) {
      pools.push_back(experts_pool(cache, kv.experts.shape[1]));
      continue;
    }
    std::vector<int64_t> arrays(cache.layers.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      SHOAL_CHECK(cache.places.at(i) < kMostArraysOfALayer);
      arrays[i] = cache.layers[i] * kMostArraysOfALayer + cache.places[i];
    }
    pools.push_back(pool_of(cache.memory, std::move(arrays), cache.array));
  }
  return pools;
}

int64_t Pull::bytes() const {
  int64_t total = 0;
  for (const Read& read : reads) total += read.from_layers.count * read.from.entries * read.bytes;
  return total * std::ssize(from_pages);
}

Pull plan_pull(const RemotePools& own, std::span<const RemotePools> group, int64_t turn,
               PageKind kind) {
  PullPlanner planner(group, turn);
  for (int64_t into = 0; into < std::ssize(own.pools); ++into) {
    const Pool& mine = own.pools[into];
    for (int64_t layer = 0; mine.kind == kind && layer < mine.layers; ++layer)
      planner.add(mine, into, layer);
  }
  return std::move(planner).finish();
}

}  // namespace shoal::transfer
