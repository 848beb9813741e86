// DeltaRule. Every block of positions is prepared by delta_block.cuh and met with the state by
// delta_state.cuh, so a token has the same bits in whichever kernel.
//
// DeltaKernel does both in turn, with a thread block for a head of a sequence. That is all of a
// decode call. It alone writes the log, and a position's place there is that of one 24 earlier,
// whose block it has read by then.
//
// A few long sequences would leave most SMs idle. So their blocks before `to` are first prepared
// side by side, into scratch, and ScanKernel streams them past the state, with a head's columns on
// four SMs. It leaves the state in the slot, for its next pass or for DeltaKernel.

#include <algorithm>

#include "compute/cuda/attention/query_tiles.cuh"
#include "compute/cuda/recurrent/delta_state.cuh"
#include "compute/cuda/recurrent/recurrent.h"

namespace shoal::cuda {
namespace {

// Those of a sequence's blocks that go through scratch, if any sequence's do.
constexpr int32_t scanned_blocks(const Sequence& sequence) {
  const int32_t settling = sequence.state.to - sequence.state.from;
  return sequence.length > 0 && settling > DeltaScratch::kShortTokens ? settling / kBlockTokens : 0;
}

// The state comes to shared memory while the first block is prepared, and stays there. Two thread
// blocks share an SM, so that one's comes while the other multiplies.
struct DeltaKernel {
  static constexpr int kThreads = BlockPreparer::kThreads;
  static constexpr int kBlocksPerSm = 2;
  using SharedState = StoredState<8>;  // So that a warp reads all banks.

  struct Shared {
    BlockPreparer preparer;
    alignas(16) float state[kDeltaWidth / 4 * SharedState::kStride];
    Barrier filled;
  };
  static_assert(kBlocksPerSm * sizeof(Shared) + kKiB <= kMaxSharedBytes);

  DeltaRule op;
  bool follows_scan;

  SHOAL_DEVICE void run(Shared& shared) const {
    const Sequence& sequence = op.sequences.rows[block_index().x];  // A copy would spill.
    const DeltaHead head{op, sequence, static_cast<int32_t>(block_index().y)};
    const StateSpan& span = sequence.state;
    if (sequence.length == 0) return clear_padding(head);
    const bool scanned = follows_scan && scanned_blocks(sequence) > 0;
    const int32_t first = scanned ? span.to : span.from;
    if (first >= sequence.length) return;
    SharedState state(shared.state, warp_index());
    const StoredState<> slot(head.slot(), warp_index());
    if (first == 0) {
      copy_state(state, HeldState{});
    } else if (warp_index() == 0) {
      fetch_state(shared, scanned ? head.slot() : head.source());
    }
    for (int32_t start = first;; start += kBlockTokens) {
      const PreparedBlock& block = shared.preparer.prepare(head, start);
      if (first > 0) wait_for_phase(shared.filled, 0);
      const bool resumes = start == span.from && span.checkpoint != kReservedPage;
      if (resumes && start == span.to) copy_state(slot, state);
      BlockStep(head, warp_index(), start, block.operands).run(state, block.values[warp_index()]);
      if (start + kBlockTokens == span.to) copy_state(slot, state);
      if (start + kBlockTokens >= sequence.length) return;
      sync_block();
    }
  }

  // Collective.
  static SHOAL_DEVICE void fetch_state(Shared& shared, const float* from) {
    constexpr int kFourKeys = StoredState<>::kStride;
    constexpr int kBytes = kFourKeys * sizeof(float);
    if (lane_index() == 0) {
      init_barrier(shared.filled, 1);
      fence_async_proxy();
      arrive_expecting(shared.filled, kWarpSize * kBytes);
    }
    sync_warp();
    const int64_t lane = lane_index();
    load_bytes(&shared.state[lane * SharedState::kStride], from + lane * kFourKeys, kBytes,
               shared.filled);
  }

  SHOAL_DEVICE void clear_padding(const DeltaHead& head) const {
    BF16* out = reinterpret_cast<BF16*>(op.out.data) + head.head * op.out.stride[1];
    for (int i = thread_index() * kVector; i < head.sequence.tokens * kDeltaWidth;
         i += kThreads * kVector) {
      const int64_t row = head.sequence.first_token + i / kDeltaWidth;
      store_vector(out + row * op.out.stride[0] + i % kDeltaWidth, Vector{});
    }
  }
};

// The blocks with numbers from `first` to `end`, for every head.
struct BlockPass {
  PreparedBlock* blocks;  // [heads, end - first]
  int32_t first;
  int32_t end;

  // No prefix sum is needed, since a sequence has at most kSpareBlocks more than its tokens fill.
  static constexpr int32_t first_of(const Sequence& sequence, int32_t index) {
    return sequence.first_token / kBlockTokens + DeltaScratch::kSpareBlocks * index;
  }
  constexpr PreparedBlock& at(int64_t head, int32_t number) const {
    return blocks[head * (end - first) + number - first];
  }
};

struct PrepareKernel {
  static constexpr int kThreads = BlockPreparer::kThreads;
  [[maybe_unused]] static constexpr int kBlocksPerSm = 4;
  using Shared = BlockPreparer;

  DeltaRule op;
  BlockPass pass;
  TokenPass all;

  SHOAL_DEVICE void run(Shared& preparer) const {
    const int32_t number = pass.first + static_cast<int32_t>(block_index().y);
    const int32_t owner = find_owner(all, [&](const Sequence& sequence, int32_t index) {
      const int32_t within = number - BlockPass::first_of(sequence, index);
      return within >= 0 && within < scanned_blocks(sequence);
    });
    if (owner < 0) return;
    const Sequence sequence = all.sequences[owner];
    const DeltaHead head{op, sequence, static_cast<int32_t>(block_index().x)};
    const int32_t within = number - BlockPass::first_of(head.sequence, owner);
    const auto* from = reinterpret_cast<const Chunk*>(
        &preparer.prepare(head, head.sequence.state.from + within * kBlockTokens));
    auto* to = reinterpret_cast<Chunk*>(&pass.at(head.head, number));
    for (int i = thread_index(); i < int{sizeof(PreparedBlock) / sizeof(Chunk)}; i += kThreads) {
      to[i] = from[i];
    }
  }
};

// More warps on an SM would wait for its shared memory, since each reads all of the operands.
struct ScanKernel {
  static constexpr int kWarps = 2;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kParts = kHeadWarps / kWarps;
  static constexpr int kStages = 3;

  struct Stage {
    BlockOperands operands;
    WarpValues values[kWarps];
  };

  struct Shared {
    Stage stages[kStages];
    Barrier filled[kStages];
  };

  DeltaRule op;
  BlockPass pass;

  SHOAL_DEVICE void run(Shared& shared) const {
    const auto index = static_cast<int32_t>(block_index().x / kParts);
    const int first_warp = static_cast<int>(block_index().x % kParts) * kWarps;
    const Sequence sequence = op.sequences.rows[index];
    const DeltaHead head{op, sequence, static_cast<int32_t>(block_index().y)};
    const int32_t own_first = BlockPass::first_of(head.sequence, index);
    const int32_t own_end = own_first + scanned_blocks(head.sequence);
    const int32_t first = Max()(own_first, pass.first);
    const int32_t count = (own_end < pass.end ? own_end : pass.end) - first;
    if (count <= 0) return;

    const auto fetch = [&](int32_t nth) {
      if (thread_index() != 0 || nth >= count) return;
      const PreparedBlock& block = pass.at(head.head, first + nth);
      Stage& stage = shared.stages[nth % kStages];
      Barrier& filled = shared.filled[nth % kStages];
      arrive_expecting(filled, sizeof(Stage));
      load_bytes(&stage.operands, &block.operands, sizeof(stage.operands), filled);
      load_bytes(stage.values, block.values[first_warp], sizeof(stage.values), filled);
    };
    if (thread_index() == 0) {
      for (Barrier& filled : shared.filled) init_barrier(filled, 1);
      fence_async_proxy();
    }
    for (int32_t nth = 0; nth < kStages - 1; ++nth) fetch(nth);
    const int warp = first_warp + warp_index();
    const int32_t start = head.sequence.state.from + (first - own_first) * kBlockTokens;
    HeldState state;
    if (start > 0)
      copy_state(state, StoredState<>(first == own_first ? head.source() : head.slot(), warp));
    for (int32_t nth = 0; nth < count; ++nth) {
      sync_block();  // The last block's stage is free.
      fetch(nth + kStages - 1);
      wait_for_phase(shared.filled[nth % kStages], nth / kStages % 2);
      const Stage& stage = shared.stages[nth % kStages];
      BlockStep(head, warp, start + nth * kBlockTokens, stage.operands)
          .run(state, stage.values[warp_index()]);
    }
    copy_state(StoredState<>(head.slot(), warp), state);
  }
};

}  // namespace

void launch_delta_rule(Queue& queue, const DeltaRule& op, const DeltaScratch& layout) {
  const int64_t tokens = op.out.shape[0];
  const int64_t heads = op.out.shape[1];
  const int64_t sequences = op.sequences.rows.shape[0];
  // Scratch costs more than it gains once the heads of all sequences keep half of the SMs busy.
  const int64_t longest = op.sequences.max_tokens;
  const bool scans = layout.blocks >= heads && longest > DeltaScratch::kShortTokens &&
                     2 * tokens * heads < longest * queue.multiprocessors();
  if (scans) {
    auto* blocks = region<PreparedBlock>(queue.scratch(layout), layout.prepared);
    const int64_t numbers = tokens / kBlockTokens + DeltaScratch::kSpareBlocks * sequences;
    for (int64_t first = 0; first < numbers; first += layout.blocks / heads) {
      const int64_t end = std::min(first + layout.blocks / heads, numbers);
      const BlockPass pass{blocks, static_cast<int32_t>(first), static_cast<int32_t>(end)};
      launch(queue, {heads, end - first},
             PrepareKernel{op, pass, {op.sequences.rows, {}, 0, static_cast<int32_t>(tokens)}});
      launch(queue, {sequences * ScanKernel::kParts, heads}, ScanKernel{op, pass});
    }
  }
  launch(queue, {sequences, heads}, DeltaKernel{op, scans});
}

}  // namespace shoal::cuda
