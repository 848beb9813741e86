// Copies of sequences out of an FP8 MLA cache, in BF16, for calls that read each key many times.

#include "compute/cuda/attention/attention.h"
#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/sm90/attention/tiling.h"

namespace shoal::cuda {
namespace {

constexpr int64_t items_of(const WidenedEntries& to, int64_t positions) {
  return positions * to.entries.shape[1] / kVector;
}

// Item `item` of a sequence is eight of its values. The sequence goes to the copy from `start`.
SHOAL_DEVICE void widen_item(const ConstActivations<3>& cache, const PageId* pages, int64_t item,
                             const WidenedEntries& to, int64_t start) {
  const bool has_rope = to.entries.shape[1] > kMlaLatent;
  const Fp8Entry layout = Fp8Entry::mla(kMlaLatent, has_rope ? kMlaRope : 0);
  // Both divisors are constants.
  const int64_t position =
      has_rope ? item * kVector / (kMlaLatent + kMlaRope) : item * kVector / kMlaLatent;
  const int64_t first = item * kVector - position * layout.values();
  if (first == 0) to.slots[start + position] = static_cast<int32_t>(start + position);
  const std::byte* entry = cache.data + slot_of(pages, cache.shape[1], position) * layout.bytes();
  BF16* out = &to.entries[start + position][first];
  if (first < kMlaLatent) {
    const auto* scale = entry + layout.scale_offset(0, first / kFp8Block);
    *reinterpret_cast<Chunk*>(out) =
        widen_codes(entry + first, *reinterpret_cast<const float*>(scale));
  } else {
    const auto* plain = reinterpret_cast<const BF16*>(entry + layout.plain_offset());
    copy_vector(out, plain + (first - kMlaLatent));
  }
}

struct WidenEntriesKernel {
  static constexpr int kThreads = 256;

  ConstActivations<3> cache;
  const PageId* pages;
  WidenedEntries to;

  SHOAL_DEVICE void run() const {
    const int64_t item = item_index<kThreads>();
    if (item < items_of(to, to.entries.shape[0])) widen_item(cache, pages, item, to, 0);
  }
};

// One warp. A sequence is copied if its tokens read each key twice on average, while there is room.
struct ChooseCopiesKernel {
  static constexpr int kThreads = kWarpSize;

  View<const Sequence, 1> sequences;
  int32_t top_k;
  int32_t room;
  SortedSequences sorted;

  SHOAL_DEVICE void run() const {
    int32_t used = 0;
    for (int64_t first = 0; first < sequences.shape[0]; first += kWarpSize) {
      const int64_t index = first + lane_index();
      const Sequence sequence = index < sequences.shape[0] ? sequences[index] : Sequence{};
      const bool pays = sequence.tokens >= kWideningTokens &&
                        int64_t{sequence.tokens} * top_k >= 2 * int64_t{sequence.length};
      const int32_t end = used + warp_scan(pays ? sequence.length : 0);
      used = shuffle(end <= room ? end : room, kWarpSize - 1);
      if (index >= sequences.shape[0]) continue;
      Sequence copy = sequence;
      copy.first_page = end - sequence.length;
      const bool copies = pays && end <= room;
      sorted.copied[index] = copies ? copy : Sequence{};
      sorted.left[index] = copies ? Sequence{} : sequence;
    }
  }
};

struct WidenCopiesKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;

  ConstActivations<3> cache;
  Sequences sequences;
  const Sequence* copied;
  WidenedEntries to;
  int64_t threads;

  SHOAL_DEVICE void run() const {
    for (int64_t index = 0; index < sequences.rows.shape[0]; ++index) {
      const Sequence copy = copied[index];
      const PageId* pages = sequences.pages.data + sequences.rows[index].first_page;
      const int64_t items = items_of(to, copy.length);
      for (int64_t item = item_index<kThreads>(); item < items; item += threads) {
        widen_item(cache, pages, item, to, copy.first_page);
      }
    }
  }
};

}  // namespace

void launch_widen_entries(Queue& queue, const KvLayer& cache, const PageId* pages,
                          const WidenedEntries& to) {
  launch_threads(queue, items_of(to, to.entries.shape[0]), WidenEntriesKernel{cache, pages, to});
}

void launch_widen_sequences(Queue& queue, const Attention& op, const WidenedEntries& to,
                            const SortedSequences& sorted) {
  launch(queue, {1},
         ChooseCopiesKernel{op.sequences.rows,
                            static_cast<int32_t>(op.selected.shape[1] * op.key_group),
                            static_cast<int32_t>(to.entries.shape[0]), sorted});
  const int64_t blocks = int64_t{WidenCopiesKernel::kBlocksPerSm} * queue.multiprocessors();
  launch(queue, {blocks},
         WidenCopiesKernel{op.cache, op.sequences, sorted.copied, to,
                           blocks * WidenCopiesKernel::kThreads});
}

}  // namespace shoal::cuda
