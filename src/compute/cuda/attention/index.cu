// The indexer's scan, in passes of as many tokens as the scratch has rows of scores.
//
// Scoring is an FP8 GEMM on wgmma, whose rows are 64 keys and whose columns are one token's heads.
// So the sum over heads needs only two shuffles, and its order is the same in every block. A block
// takes pieces from the schedule, each of up to four tokens, which share the keys as they stream
// through shared memory. An SM holds four warpgroups, so some multiply while others sum.
//
// Choosing is a radix search for the lowest score that is kept, and one ordered pass to list them.
// Where a shortlist is followed every key is still scored, but only the listed ones are searched.

#include <algorithm>

#include "compute/cuda/attention/attention.h"
#include "compute/cuda/attention/schedule.cuh"
#include "compute/cuda/kernel/panel.cuh"
#include "compute/cuda/kernel/ring.cuh"

namespace shoal::cuda {
namespace {

static_assert(kIndexWidth == kPanelBytes);

struct ScoreKernel {
  static constexpr int kThreads = 2 * kWarpgroupSize;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kKeys = 2 * kWarpgroupRows;
  static constexpr int kTokens = 4;
  static constexpr int kStages = 4;
  static constexpr int kOwnHeads = kMaxIndexHeads / 4;

  struct Shared {
    Panel<kKeys> keys[kStages];
    Panel<kMaxIndexHeads> queries[kTokens];
    float scales[kStages][kKeys];
    // In the order of the sums' columns, for each of the four lanes that share a key.
    Vector weights[kTokens][kOwnHeads / kVector][4];
  };

  IndexSelect op;
  Schedule<kTokens> schedule;
  View<float, 2> scores;

  SHOAL_DEVICE void run(Shared& shared) const {
    const auto block = static_cast<int32_t>(block_index().x);
    Cursor cursor = schedule.seek(block);
    for (Piece piece; (piece = schedule.next(block, cursor)).rows > 0;) score_piece(shared, piece);
  }

  SHOAL_DEVICE void score_piece(Shared& shared, const Piece& piece) const {
    const int32_t visible = schedule.visible_keys(piece, piece.rows - 1);
    const int32_t first = piece.first_tile * kTileKeys;
    const int32_t end = visible < piece.end_tile * kTileKeys ? visible : piece.end_tile * kTileKeys;
    if (visible <= schedule.idle_keys || first >= end) return;

    const PageId* pages = op.sequences.pages.data + piece.sequence.first_page;
    const int64_t token = piece.token(0, 1);
    sync_block();  // The last piece is done.
    for (int row = 0; row < piece.rows; ++row) {
      load_query(shared, row, schedule.pass.first_token + token + row);
    }
    for (int stage = 0; stage < kStages - 1; ++stage) {
      load_keys(shared, stage, pages, first + stage * kKeys, end);
    }
    for (int32_t key = first, step = 0; key < end; key += kKeys, ++step) {
      wait_for_copies<kStages - 2>();
      fence_async_proxy();
      sync_block();  // This step's stage is whole, and the last step's is free.
      load_keys(shared, (step + kStages - 1) % kStages, pages, key + (kStages - 1) * kKeys, end);
      for (int row = 0; row < piece.rows; ++row) {
        score(shared, step % kStages, row, &scores[token + row][key]);
      }
    }
  }

  // Heads that the indexer lacks become zero. The copies join the first keys' group.
  SHOAL_DEVICE void load_query(Shared& shared, int row, int64_t token) const {
    using Fill = PanelFill<kMaxIndexHeads, kThreads>;
    const int64_t heads = op.query_codes.shape[1];
    SHOAL_UNROLL
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int head = Fill::row(round);
      const int64_t vector = token * heads + (head < heads ? head : 0);
      const int offset = Fill::chunk() * kChunkBytes;
      copy_async<kChunkBytes>(&shared.queries[row].at(head, Fill::chunk()),
                              op.query_codes.data + vector * kIndexWidth + offset, head < heads);
    }
    const int head = thread_index();
    if (head >= kMaxIndexHeads) return;
    const int own = head / 8 * 2 + head % 2;
    copy_async<4>(&shared.weights[row][own / kVector][head % 8 / 2].at[own % kVector],
                  &op.head_weights[token][head < heads ? head : 0], head < heads);
  }

  // Keys from `end` on are never read, and become zero.
  SHOAL_DEVICE void load_keys(Shared& shared, int stage, const PageId* pages, int32_t first,
                              int32_t end) const {
    using Fill = PanelFill<kKeys, kThreads>;
    // Unsigned 32-bit values let the compiler narrow slot_of's division.
    const auto page_size = static_cast<uint32_t>(op.cache.keys.shape[1]);
    if (first < end) {
      SHOAL_UNROLL
      for (int round = 0; round < Fill::kRounds; ++round) {
        const int row = Fill::row(round);
        const bool live = first + row < end;
        const int64_t slot =
            slot_of(pages, page_size, static_cast<uint32_t>(live ? first + row : 0));
        const int offset = Fill::chunk() * kChunkBytes;
        copy_async<kChunkBytes>(&shared.keys[stage].at(row, Fill::chunk()),
                                op.cache.keys.data + slot * kIndexWidth + offset, live);
        if (offset == 0) {
          copy_async<4>(&shared.scales[stage][row], op.cache.scales.data + slot, live);
        }
      }
    }
    commit_copies();
  }

  // Collective: this warpgroup's half of a stage, for one token.
  static SHOAL_DEVICE void score(Shared& shared, int stage, int row, float* out) {
    const int first = warpgroup_index() * kWarpgroupRows;
    const Descriptor keys = shared.keys[stage].operand(first);
    const Descriptor heads = shared.queries[row].operand();
    float matches[kMaxIndexHeads / 2];
    begin_wgmmas();
    SHOAL_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      wgmma_fp8(matches, keys + step * kStepBytes, heads + step * kStepBytes, step > 0);
    }
    commit_wgmmas();
    const Vector weights[] = {shared.weights[row][0][lane_index() % 4],
                              shared.weights[row][1][lane_index() % 4]};
    wait_for_wgmmas<0>();
    pin(matches);
    float totals[2] = {};
    SHOAL_UNROLL
    for (int i = 0; i < kMaxIndexHeads / 2; ++i) {
      const int own = i / 4 * 2 + i % 2;
      float& total = totals[i / 2 % 2];
      total = fmaf(weights[own / kVector].at[own % kVector], fmaxf(matches[i], 0), total);
    }
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = first + place_in_wide_sum(thread_in_warpgroup(), 2 * half).row;
      const float total = warp_reduce<4>(totals[half], Sum());
      if (lane_index() % 4 == half) out[key] = total * shared.scales[stage][key];
    }
  }
};

// A block a token.
struct ChooseKernel {
  static constexpr int kThreads = 1024;
  static constexpr int kDigitBits = 11;
  static constexpr int kDigits = 1 << kDigitBits;
  static constexpr int kThreadDigits = kDigits / kThreads;

  // Ranks above `lowest` are kept, and the first `ties` of those equal to it.
  struct Cut {
    uint32_t lowest;
    int32_t ties;
  };

  struct Shared {
    BlockReducer<kThreads> block;
    int32_t counts[kDigits];
    Cut cut;
    int32_t keys;
  };

  TokenPass pass;
  View<float, 2> scores;
  View<int32_t, 2> selected;
  int32_t ratio;
  Shortlist shortlist;

  static SHOAL_DEVICE uint32_t rank(float score) {
    return static_cast<uint32_t>(rank_of(score, 0) >> 32);
  }

  SHOAL_DEVICE void run(Shared& shared) const {
    const auto token = static_cast<int32_t>(block_index().x);
    if (warp_index() == 0) {
      const int32_t length = find_token(pass, token).length;
      if (lane_index() == 0) shared.keys = length / ratio;
    }
    sync_block();
    const int32_t keys = shared.keys;
    float* row = scores[token].data;
    const View<int32_t, 1> out = selected[pass.first_token + token];
    if (shortlist.blocks.data == nullptr) return keep_best(shared, row, keys, out);

    const View<int32_t, 1> listed = shortlist.blocks[pass.first_token + token];
    const auto size = static_cast<int32_t>(shortlist.block_keys);
    const auto most = static_cast<int32_t>(listed.shape[0]);
    const int32_t blocks = (keys + size - 1) / size;
    const bool follows = !shortlist.is_made && blocks > most;
    const auto position_of = [&](int32_t key) { return listed[key / size] * size + key % size; };
    int32_t count = keys;
    if (follows) {
      const int32_t last = keys - listed[most - 1] * size;
      count = (most - 1) * size + (last < size ? last : size);
      shrink(row, count, [&](int32_t key) { return row[position_of(key)]; });
    }
    keep_best(shared, row, count, out);
    sync_block();
    for (int32_t i = thread_index(); follows && i < out.shape[0]; i += kThreads)
      out[i] = position_of(out[i]);
    if (!shortlist.is_made) return;
    shrink(row, blocks > most ? blocks : 0, [&](int32_t block) {
      float best = block + 1 < blocks ? -kInfinity : kInfinity;
      for (int32_t i = 0; i < size && block + 1 < blocks; ++i)
        best = fmaxf(best, row[block * size + i]);
      return best;
    });
    keep_best(shared, row, blocks, listed);
  }

  // row[i] = value(i), which reads nothing before row[i].
  static SHOAL_DEVICE void shrink(float* row, int32_t count, const auto& value) {
    for (int32_t i = thread_index(); i - thread_index() < count; i += kThreads) {
      const float own = i < count ? value(i) : 0;
      sync_block();
      if (i < count) row[i] = own;
    }
    sync_block();
  }

  static SHOAL_DEVICE void keep_best(Shared& shared, const float* row, int32_t keys,
                                     const View<int32_t, 1>& out) {
    const auto top_k = static_cast<int32_t>(out.shape[0]);
    if (keys <= top_k) {
      for (int32_t key = thread_index(); key < keys; key += kThreads) out[key] = key;
      return;
    }
    Cut cut{0, top_k};
    for (int known = 0; known < 32; known += kDigitBits)
      cut = narrow(shared, row, keys, cut, known);
    list(shared, row, keys, cut, out.data);
  }

  // Finds the next digit of a cut whose first `known` bits are right.
  static SHOAL_DEVICE Cut narrow(Shared& shared, const float* row, int32_t keys, Cut cut,
                                 int known) {
    const uint32_t mask = ~(~0U >> known);
    for (int digit = thread_index(); digit < kDigits; digit += kThreads) shared.counts[digit] = 0;
    sync_block();
    for_each_value<kThreads>(row, keys, [&](float score, int /*key*/) {
      const uint32_t bits = rank(score);
      if ((bits & mask) != cut.lowest) return;
      atomic_add(&shared.counts[bits << known >> (32 - kDigitBits)], 1);
    });
    sync_block();

    const int highest = kDigits - 1 - thread_index() * kThreadDigits;
    int32_t own = 0;
    SHOAL_UNROLL
    for (int i = 0; i < kThreadDigits; ++i) own += shared.counts[highest - i];
    int32_t above = shared.block.scan(own).before;
    SHOAL_UNROLL
    for (int i = 0; i < kThreadDigits; ++i) {
      const int32_t count = shared.counts[highest - i];
      if (above < cut.ties && above + count >= cut.ties) {
        const auto digit = static_cast<uint32_t>(highest - i);
        shared.cut = {cut.lowest | digit << (32 - kDigitBits) >> known, cut.ties - above};
      }
      above += count;
    }
    sync_block();
    return shared.cut;
  }

  // One scan counts both the higher ranks and the ties, in the two halves of a word.
  static SHOAL_DEVICE void list(Shared& shared, const float* row, int32_t keys, Cut cut,
                                int32_t* out) {
    constexpr int32_t kTie = 1 << 16;
    int32_t higher_so_far = 0;
    int32_t ties_so_far = 0;
    const auto read = [&](int32_t first) {
      return first < keys ? load_vector(row + first) : Vector{};
    };
    Vector next = read(thread_index() * kVector);
    for (int32_t start = 0; start < keys; start += kThreads * kVector) {
      const int32_t first = start + thread_index() * kVector;
      const Vector values = next;
      next = read(first + kThreads * kVector);
      int32_t kinds[kVector];
      int32_t own = 0;
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const uint32_t bits = rank(values.at[i]);
        kinds[i] = first + i >= keys || bits < cut.lowest ? 0 : bits == cut.lowest ? kTie : 1;
        own += kinds[i];
      }
      const auto [before, total] = shared.block.scan(own);
      int32_t higher = higher_so_far + before % kTie;
      int32_t ties = ties_so_far + before / kTie;
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) {
        if (kinds[i] == 1 || (kinds[i] == kTie && ties < cut.ties)) {
          out[higher + (ties < cut.ties ? ties : cut.ties)] = first + i;
        }
        higher += kinds[i] % kTie;
        ties += kinds[i] / kTie;
      }
      higher_so_far += total % kTie;
      ties_so_far += total / kTie;
    }
  }
};

}  // namespace

void launch_choose_keys(Queue& queue, const TokenPass& pass, View<float, 2> scores,
                        const IndexSelect& op) {
  launch(queue, {pass.tokens},
         ChooseKernel{pass, scores, op.selected, static_cast<int32_t>(op.ratio), op.shortlist});
}

void launch_index_select(Queue& queue, const IndexSelect& op, const IndexScratch& layout) {
  static_assert(IndexScratch::kKeyMultiple % ScoreKernel::kKeys == 0);
  const View<float, 2> scores(region<float>(queue.scratch(layout), layout.scores),
                              {layout.rows, layout.keys});
  const int64_t room = int64_t{ScoreKernel::kBlocksPerSm} * queue.multiprocessors();
  for_each_pass(
      op.sequences.rows, {}, op.selected.shape[0], layout.rows, [&](const TokenPass& pass) {
        Schedule<ScoreKernel::kTokens> schedule{
            .pass = pass,
            .ratio = static_cast<int32_t>(op.ratio),
            .idle_keys = static_cast<int32_t>(op.selected.shape[1]),
            .grain = ScoreKernel::kKeys / kTileKeys};
        schedule.blocks = blocks_for_line(schedule.longest_line(layout.keys * op.ratio), room);
        launch(queue, {schedule.blocks}, ScoreKernel{op, schedule, scores});
        launch_choose_keys(queue, pass, scores, op);
      });
}

}  // namespace shoal::cuda
