#pragma once

// How a tile of keys reaches shared memory as BF16 panels, while the last tile is being used.
// start() begins a tile's copies, and finish() waits for them and is a barrier. `place(row)` gives
// a row's KeyPlace. Rows from `rows` on are not read, and become zero.

#include "backend/cuda/attention/forms.cuh"
#include "backend/cuda/attention/tiling.h"
#include "backend/cuda/kernel/fp8.cuh"
#include "backend/cuda/kernel/panel.cuh"

namespace shoal::cuda {

template <class Form>
using KeyStage = Panel<kTileKeys>[Form::kPanels];

// Copies land in two stages by turns.
template <class Form, int Threads>
class Bf16Keys {
 public:
  static constexpr int kValueBytes = 2;

  SHOAL_DEVICE void start(const Attention& op, int turn, int rows, const auto& place) {
    KeyPlace keys[Fill::kRounds];
    SHOAL_UNROLL
    for (int round = 0; round < Fill::kRounds; ++round) keys[round] = place(Fill::row(round));
    SHOAL_UNROLL
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int row = Fill::row(round);
      const int column = Fill::chunk() * kVector;
      SHOAL_UNROLL
      for (int panel = 0; panel < Form::kPanels; ++panel) {
        copy_async<kChunkBytes>(&stages_[turn][panel].at(row, Fill::chunk()),
                                Form::panel(op, keys[round], panel) + column, row < rows);
      }
    }
    commit_copies();
  }

  SHOAL_DEVICE KeyStage<Form>& finish(int turn) {
    wait_for_copies<0>();
    sync_block();  // This stage is whole, and the other is free.
    return stages_[turn];
  }

 private:
  using Fill = PanelFill<kTileKeys, Threads>;

  KeyStage<Form> stages_[2];
};

// Copies land as they are, and are widened into the one stage.
template <class Form, int Threads>
class Fp8Keys {
 public:
  static constexpr int kValueBytes = 1;

  SHOAL_DEVICE void start(const Attention& op, int /*turn*/, int rows, const auto& place) {
    const Fp8Entry layout{int64_t{Form::kVectors} * op.kv_heads, Form::kVectorWidth};
    SHOAL_UNROLL_BY(1)
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int row = Fill::row(round);
      const KeyPlace key = place(row);
      const auto vector_of = [&](int panel) {
        return key.kv_head + int64_t{panel / kVectorPanels} * op.kv_heads;
      };
      SHOAL_UNROLL
      for (int pair = 0; pair < kCodePanels; pair += 2) {
        const int panel = pair + Fill::chunk() / 4;
        const int64_t first = Fill::chunk() % 4 * int64_t{kChunkBytes};
        const int64_t offset =
            vector_of(panel) * Form::kVectorWidth + panel % kVectorPanels * kPanelValues + first;
        copy_async<kChunkBytes>(&codes_[panel][row][first], key.entry + offset, row < rows);
      }
      if (const int panel = Fill::chunk(); panel < kCodePanels) {
        const int64_t run = panel % kVectorPanels * kPanelValues / kFp8Block;
        copy_async<4>(&scales_[row][panel], key.entry + layout.scale_offset(vector_of(panel), run),
                      row < rows);
      }
      if constexpr (kHasPlain) {
        const int64_t offset = layout.plain_offset() + int64_t{Fill::chunk()} * kChunkBytes;
        copy_async<kChunkBytes>(&plain_.at(row, Fill::chunk()), key.entry + offset, row < rows);
      }
    }
    commit_copies();
  }

  SHOAL_DEVICE KeyStage<Form>& finish(int /*turn*/) {
    wait_for_copies<0>();
    sync_block();  // The copies are whole, and the stage is free.
    const int chunk = Fill::chunk();
    SHOAL_UNROLL_BY(1)
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int row = Fill::row(round);
      SHOAL_UNROLL_BY(2)
      for (int panel = 0; panel < kCodePanels; ++panel) {
        stage_[panel].at(row, chunk) =
            widen_codes(&codes_[panel][row][int64_t{chunk} * kVector], scales_[row][panel]);
      }
      if constexpr (kHasPlain) stage_[kCodePanels].at(row, chunk) = plain_.at(row, chunk);
    }
    sync_block();  // And now the reverse.
    return stage_;
  }

 private:
  using Fill = PanelFill<kTileKeys, Threads>;
  static constexpr int kVectorPanels = Form::kVectorWidth / kPanelValues;
  static constexpr int kCodePanels = Form::kVectors * kVectorPanels;
  static constexpr bool kHasPlain = Form::kPanels > kCodePanels;
  static_assert(kCodePanels % 2 == 0 && kCodePanels <= kPanelChunks);

  KeyStage<Form> stage_;
  Panel<kHasPlain ? kTileKeys : 1> plain_;
  Fp8 codes_[kCodePanels][kTileKeys][kPanelValues];
  float scales_[kTileKeys][kCodePanels];
};

}  // namespace shoal::cuda
