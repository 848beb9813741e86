#pragma once

// How a block's first warpgroup brings a tile of keys to shared memory as BF16 panels. Pages may
// have any size and sparse keys lie anywhere, so rows are copied one by one and not by the TMA.
//
// load() fills a stage, and each thread arrives at `filled` once. `places` are those of this
// thread's rows in the tile that lies kTilesAhead further on. Its rows from `rows` on are not read,
// and become zero.

#include "compute/cuda/attention/forms.cuh"
#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/panel.cuh"
#include "compute/cuda/sm90/attention/tiling.h"

namespace shoal::cuda {

template <class Form>
using KeyStage = Panel<kTileKeys>[Form::kPanels];

template <class Form>
struct Bf16Keys {
  using Fill = PanelFill<kTileKeys, kWarpgroupSize>;
  static constexpr int kValueBytes = 2;
  static constexpr int kTilesAhead = 0;
  static constexpr int kOwnRows = Fill::kRounds;

  static SHOAL_DEVICE int row(int own) { return Fill::row(own); }

  static SHOAL_DEVICE void load(const Attention& op, const KeyPlace (&places)[kOwnRows], int rows,
                                KeyStage<Form>& stage, Barrier& filled) {
    const int column = Fill::chunk() * kVector;
    SHOAL_UNROLL
    for (int own = 0; own < kOwnRows; ++own) {
      SHOAL_UNROLL
      for (int panel = 0; panel < Form::kPanels; ++panel) {
        copy_async<kChunkBytes>(&stage[panel].at(row(own), Fill::chunk()),
                                Form::panel(op, places[own], panel) + column, row(own) < rows);
      }
    }
    arrive_after_copies(filled);
  }
};

// Keeps the next tile in flight. It comes to L2 while this one is widened, and to registers while
// the loader waits for a stage, since the absorbed form leaves no shared memory for it. The loads
// cannot start sooner: the proxy fence would wait for them. Two threads share a row, and take its
// chunks in turns.
template <class Form>
class Fp8Keys {
 public:
  static constexpr int kValueBytes = 1;
  static constexpr int kTilesAhead = 1;
  static constexpr int kOwnRows = 1;

  // Eight neighbouring threads have rows 0, 1, 4 and 5, or the other four, and so write all banks.
  static SHOAL_DEVICE int row(int /*own*/) {
    const int pair = thread_index() / 2;
    return (pair & ~6) | (pair & 2) << 1 | (pair & 4) >> 1;
  }

  SHOAL_DEVICE void fetch(const Attention& op, const KeyPlace (&places)[kOwnRows], int rows) {
    entry_ = row(0) < rows ? places[0].entry : nullptr;
    SHOAL_UNROLL
    for (int run = 0; run < kRuns; ++run) runs_[run] = fetch_run(op, places[0], run);
  }

  SHOAL_DEVICE void load(const Attention& op, const KeyPlace (&places)[kOwnRows], int rows,
                         KeyStage<Form>& stage, Barrier& filled) {
    if constexpr (kHasPlain) copy_plain(op, stage[Form::kPanels - 1]);
    if (row(0) < rows) prefetch(op, places[0]);
    SHOAL_UNROLL
    for (int run = 0; run < kRuns; ++run)
      widen(runs_[run], chunks_of(run), &stage[run * kRunPanels]);
    if constexpr (kHasPlain) wait_for_copies<0>();
    fence_async_proxy();
    arrive(filled);
    fetch(op, places, rows);
  }

 private:
  static constexpr int kRunCodes = Form::kVectorWidth < kFp8Block ? Form::kVectorWidth : kFp8Block;
  static constexpr int kVectorRuns = (Form::kVectorWidth + kRunCodes - 1) / kRunCodes;
  static constexpr int kRuns = Form::kVectors * kVectorRuns;
  static constexpr int kRunPanels = kRunCodes / kPanelValues;
  static constexpr int kRunChunks = kRunCodes / kChunkBytes / 2;
  static constexpr bool kHasPlain =
      Form::kPanels > Form::kVectors* Form::kVectorWidth / kPanelValues;

  // A thread's. A vector's last run may be short.
  static constexpr int chunks_of(int run) {
    const int left = Form::kVectorWidth - run % kVectorRuns * kRunCodes;
    return left < kRunCodes ? left / kChunkBytes / 2 : kRunChunks;
  }

  // This thread's half of the codes that share a scale.
  struct Run {
    Chunk codes[kRunChunks];
    float scale;
  };

  static SHOAL_DEVICE int chunk(int own) { return 2 * own + thread_index() % 2; }

  struct RunPlace {
    const Chunk* codes;
    const float* scale;
  };

  static SHOAL_DEVICE RunPlace find_run(const Attention& op, const KeyPlace& key, int run) {
    const Fp8Entry layout{Form::kVectors == 1 ? 1 : int64_t{Form::kVectors} * op.kv_heads,
                          Form::kVectorWidth};
    const int64_t vector =
        Form::kVectors == 1 ? 0 : key.kv_head + int64_t{run / kVectorRuns} * op.kv_heads;
    const int64_t within = run % kVectorRuns;
    return {reinterpret_cast<const Chunk*>(key.entry + vector * Form::kVectorWidth +
                                           within * kRunCodes),
            reinterpret_cast<const float*>(key.entry + layout.scale_offset(vector, within))};
  }

  static SHOAL_DEVICE const Chunk* plain_of(const std::byte* entry) {
    constexpr int64_t kOffset = Fp8Entry::mla(Form::kVectorWidth, kMlaRope).plain_offset();
    return reinterpret_cast<const Chunk*>(entry + kOffset);
  }

  // Entries start anywhere in a line, so a row's threads ask for the two ends of each part.
  static SHOAL_DEVICE void prefetch(const Attention& op, const KeyPlace& key) {
    const bool back = thread_index() % 2 == 1;
    SHOAL_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      prefetch_line(find_run(op, key, run).codes + (back ? 2 * chunks_of(run) - 1 : 0));
    }
    prefetch_line(back ? find_run(op, key, kRuns - 1).scale : find_run(op, key, 0).scale);
    if constexpr (kHasPlain) prefetch_line(plain_of(key.entry) + (back ? kPanelChunks - 1 : 0));
  }

  SHOAL_DEVICE Run fetch_run(const Attention& op, const KeyPlace& key, int run) const {
    Run fetched{};
    if (entry_ == nullptr) return fetched;
    const RunPlace from = find_run(op, key, run);
    SHOAL_UNROLL
    for (int own = 0; own < chunks_of(run); ++own) fetched.codes[own] = from.codes[chunk(own)];
    fetched.scale = *from.scale;
    return fetched;
  }

  // Registers have no room for these, so they come while the codes are widened.
  SHOAL_DEVICE void copy_plain(const Attention& op, Panel<kTileKeys>& panel) const {
    const bool live = entry_ != nullptr;
    const Chunk* from = plain_of(live ? entry_ : op.cache.data);
    SHOAL_UNROLL
    for (int own = 0; own < kPanelChunks / 2; ++own) {
      copy_async<kChunkBytes>(&panel.at(row(0), chunk(own)), from + chunk(own), live);
    }
    commit_copies();
  }

  // A chunk of codes widens to two.
  static SHOAL_DEVICE void widen(const Run& run, int chunks, Panel<kTileKeys>* panels) {
    SHOAL_UNROLL
    for (int own = 0; own < chunks; ++own) {
      SHOAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int word = 2 * half;
        const uint32_t low = run.codes[own].words[word];
        const uint32_t high = run.codes[own].words[word + 1];
        const Fp8Vector codes{{static_cast<uint16_t>(low), static_cast<uint16_t>(low >> 16),
                               static_cast<uint16_t>(high), static_cast<uint16_t>(high >> 16)}};
        panels[own / 2].at(row(0), 2 * chunk(own % 2) + half) = widen_codes(&codes, run.scale);
      }
    }
  }

  Run runs_[kRuns];
  const std::byte* entry_;  // Of the row that runs_ holds, or null if it is past the keys.
};

}  // namespace shoal::cuda
