#include "cluster/transfer/pools.h"

#include <algorithm>

namespace shoal::transfer {
namespace {

// `memory` is [layers * pages, entries, width].
Pool pool_of(const ConstActivations<3>& memory, int64_t layers, const CacheArray& array = {}) {
  const auto [all_pages, entries, width] = memory.shape;
  const int64_t bytes = width * size_of(memory.type);
  return {reinterpret_cast<uint64_t>(memory.data),
          layers,
          all_pages / layers,
          entries,
          bytes,
          array.parts.empty() ? std::vector<EntryPart>{{0, 0, bytes}} : array.parts,
          array.kind};
}

}  // namespace

std::vector<Pool> pools_of(const KvPools& kv) {
  const auto [full_pages, page_size] = kv.tokens.shape;
  static_assert(sizeof(TokenId) == size_of(DType::kF32));
  std::vector<Pool> pools{pool_of(
      {reinterpret_cast<const std::byte*>(kv.tokens.data), DType::kF32, {full_pages, page_size, 1}},
      1)};
  for (const CachePool& cache : kv.pools) {
    if (cache.array.kind != PageKind::kCheckpoint)  // A decode server has no use for those.
      pools.push_back(pool_of(cache.memory, std::ssize(cache.layers), cache.array));
  }
  return pools;
}

int64_t Pull::bytes() const {
  int64_t total = 0;
  for (const Read& read : reads) total += read.from.layers * read.from.entries * read.bytes;
  return total * std::ssize(from_pages);
}

Pull plan_pull(const RemotePools& own, std::span<const RemotePools> group, int64_t turn,
               PageKind kind) {
  Pull pull;
  // Adds the read that `fits` gives for the first rank for which it gives one.
  const auto add = [&](int64_t into, const auto& fits) {
    const Pool& mine = own.pools[into];
    for (size_t i = 0; i < group.size(); ++i) {
      const RemotePools& rank = group[(turn + i) % group.size()];
      if (rank.pools.size() != own.pools.size()) continue;
      const Pool& theirs = rank.pools[into];
      if (theirs.kind != kind || theirs.layers != mine.layers || theirs.entries != mine.entries)
        continue;
      std::optional<Read> read = fits(theirs);
      if (!read) continue;
      read->source = std::ranges::find(pull.workers, rank.worker) - pull.workers.begin();
      if (read->source == std::ssize(pull.workers)) pull.workers.push_back(rank.worker);
      Read* last = pull.reads.empty() ? nullptr : &pull.reads.back();
      if (last != nullptr && last->into == into && last->source == read->source &&
          last->from_offset + last->bytes == read->from_offset &&
          last->into_offset + last->bytes == read->into_offset) {
        last->bytes += read->bytes;
        return true;
      }
      read->into = into;
      read->from = theirs;
      read->from.parts.clear();
      pull.reads.push_back(std::move(*read));
      return true;
    }
    return false;
  };

  for (int64_t into = 0; into < std::ssize(own.pools); ++into) {
    const Pool& mine = own.pools[into];
    if (mine.kind != kind) continue;
    const auto whole = [&](const Pool& theirs) -> std::optional<Read> {
      if (theirs.parts != mine.parts || theirs.entry_bytes != mine.entry_bytes) return std::nullopt;
      return Read{.bytes = mine.entry_bytes};
    };
    if (add(into, whole)) continue;
    for (const EntryPart& part : mine.parts) {
      const auto one_part = [&](const Pool& theirs) -> std::optional<Read> {
        const auto same = std::ranges::find(theirs.parts, part.id, &EntryPart::id);
        if (same == theirs.parts.end() || same->bytes != part.bytes) return std::nullopt;
        return Read{.from_offset = same->offset, .into_offset = part.offset, .bytes = part.bytes};
      };
      if (!add(into, one_part))
        throw failure("no rank of the prefill server holds part of this one's cache");
    }
  }
  return pull;
}

}  // namespace shoal::transfer
