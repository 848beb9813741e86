#pragma once

// Attention with a running softmax, for every form in forms.cuh.
//
// A block takes pieces from the schedule, one after another: each is a tile of one sequence's rows,
// one KV head and a run of keys. Its first warpgroup finds them, and streams their keys through a
// ring of stages, 64 at a time. Two more multiply with wgmma, each for 64 rows of its own, so that
// one's softmax runs beside the other's GEMMs. A piece's first keys come while the last one's
// results are stored.
//
// With 512 values, a row has more than a warpgroup's registers hold. There the two
// share 64 rows and take half the values each: the leader computes the softmax, and hands its
// terms to the follower, thread to thread.
//
// Keys that no row of the block may see are never read, since they may be NaN. Key tiles start at
// multiples of 64, and a tile that a row cannot see changes none of its bits. So with the fixed
// spans of partials.cuh a row's result depends on its position alone.
//
// In sparse attention each token is a sequence of its own, whose keys are the selected positions.
// window.cuh says how a window joins them.

#include <cmath>
#include <numbers>

#include "compute/cuda/attention/window.cuh"
#include "compute/cuda/kernel/ring.cuh"
#include "compute/cuda/sm90/attention/key_loaders.cuh"

namespace shoal::cuda {

template <class Form, template <class> class Loader>
struct FlashKernel {
  static constexpr int kMultipliers = 2;
  static constexpr int kThreads = (1 + kMultipliers) * kWarpgroupSize;
  static constexpr bool kHasWindow = std::is_same_v<Form, WindowForm>;
  static constexpr int kValueWidth = Form::kValuePanels * kPanelValues;
  static constexpr bool kSharesRows = kValueWidth > 256;
  static constexpr int kRows = kSharesRows ? kWarpgroupRows : kMultipliers * kWarpgroupRows;
  static constexpr bool kIsWide = kValueWidth >= 256;  // Queries then stay in shared memory.
  static constexpr int kStages = kIsWide ? 2 : 4;
  static constexpr int kQuerySteps = Form::kKeyPanels * kPanelSteps;
  // A multiplier's values are kParts sums side by side.
  static constexpr int kOwnValues = kSharesRows ? kValueWidth / kMultipliers : kValueWidth;
  static constexpr int kPartValues = kOwnValues < 128 ? kOwnValues : 128;
  static constexpr int kParts = kOwnValues / kPartValues;
  // Each warpgroup starts with 168. The loader gets what is left, for a tile of FP8 keys.
  static constexpr int kLeaderRegisters = kIsWide && !kSharesRows ? 192
                                          : Form::kKeyPanels > 2  ? 208
                                                                  : 200;
  static constexpr int kFollowerRegisters = kSharesRows ? 176 : kLeaderRegisters;
  static constexpr int kLoaderRegisters = 3 * 168 - kLeaderRegisters - kFollowerRegisters;

  using Keys = Loader<Form>;
  using Stage = KeyStage<Form>;
  using HeldQueries = uint32_t[kIsWide ? 1 : kQuerySteps][4];

  struct NoWindow {};

  struct Task : Piece {
    int32_t end_key;  // The first that is past the piece, or that no row sees.
    int32_t visible[kRows];
    std::conditional_t<kHasWindow, TileWindow<kRows>, NoWindow> window;

    constexpr int32_t first_key() const { return first_tile * kTileKeys; }
    constexpr bool has_keys() const { return first_key() < end_key; }
  };

  struct Handover {
    Chunk terms[kKeySteps][kWarpgroupSize];
    float maximum[2][kWarpgroupSize];
    Ring<1> ring;
  };

  struct Shared {
    Panel<kRows> query[Form::kKeyPanels];
    Stage stages[kStages];
    Handover handover;
    Ring<kStages> ring;
    Ring<1> query_ring;
    Ring<2> task_ring;
    Task tasks[2];  // Here these three take no registers.
    Cursor cursor;
    int32_t round;  // Of whole units.
  };

  // A warpgroup's places in the rings, which run on from task to task.
  struct Turns {
    Ring<kStages>::Turn keys;
    Ring<1>::Turn query;
    Ring<1>::Turn handover;
  };

  struct Running {
    float maximum[2] = {-kInfinity, -kInfinity};
    float total[2] = {};
    float values[kParts][kPartValues / 2] = {};
  };

  Attention op;
  Schedule<kRows> schedule;
  Partials partials;

  SHOAL_DEVICE void run(Shared& shared) const {
    if (warp_index() == 0) start(shared);
    sync_block();
    const int multiplier = warpgroup_index() - 1;
    Turns turns;
    if (multiplier < 0) {
      shrink_registers<kLoaderRegisters>();
      for_each_task<true>(shared, [&](const Task& task) { load(shared, task, turns); });
      commit_copies();
      wait_for_copies<0>();
    } else if (kSharesRows && multiplier == 1) {
      grow_registers<kFollowerRegisters>();
      for_each_task(shared, [&](const Task& task) { follow(shared, task, turns); });
    } else {
      grow_registers<kLeaderRegisters>();
      const int first_row = kSharesRows ? 0 : multiplier * kWarpgroupRows;
      for_each_task(shared, [&](const Task& task) {
        if (!kSharesRows && first_row >= uniform(task.rows)) return sit_out(shared, task, turns);
        lead(shared, task, first_row, turns);
      });
    }
  }

  static SHOAL_DEVICE int32_t block() { return static_cast<int32_t>(block_index().x); }
  // Collective. The shuffle tells the compiler that a warp's lanes agree.
  static SHOAL_DEVICE int32_t uniform(int32_t value) { return shuffle(value, 0); }
  static SHOAL_DEVICE int row_of(int half) {
    return place_in_wide_sum(thread_in_warpgroup(), 2 * half).row;
  }

  SHOAL_DEVICE void start(Shared& shared) const {
    const Cursor cursor = partials.cuts != nullptr ? schedule.seek(block()) : Cursor{};
    if (lane_index() != 0) return;
    if (partials.cuts != nullptr) partials.cuts[block()].head.rows = 0;
    shared.cursor = cursor;
    shared.round = 0;
    shared.ring.init(kWarpgroupSize, kMultipliers);
    shared.query_ring.init(kWarpgroupSize, kSharesRows ? 1 : kMultipliers);
    shared.task_ring.init(kWarpSize, 1 + kMultipliers);
    shared.handover.ring.init(kWarpgroupSize, 1);
  }

  // The block's first warp posts each task, and at last one with no rows.
  template <bool Posts = false>
  SHOAL_DEVICE void for_each_task(Shared& shared, const auto& work) const {
    for (Ring<2>::Turn turn;; turn.advance()) {
      Task& task = shared.tasks[turn.stage];
      if (Posts && warp_index() == 0) {
        Barrier& posted = shared.task_ring.acquire(turn);
        post(partials.cuts != nullptr ? next_piece(shared) : next_unit(shared), task);
        arrive(posted);
      }
      shared.task_ring.wait_until_filled(turn);
      if (uniform(task.rows) == 0) return;
      work(task);
      shared.task_ring.release(turn);
    }
  }

  SHOAL_DEVICE Piece next_piece(Shared& shared) const {
    Cursor cursor = shared.cursor;
    const Piece piece = schedule.next(block(), cursor);
    sync_warp();
    if (lane_index() != 0) return piece;
    shared.cursor = cursor;
    if (piece.first_tile == 0 && piece.end_tile < piece.unit_tiles) {
      partials.cuts[block()] = {piece, cursor.share};
    }
    return piece;
  }

  // Units shrink as their numbers rise, so the blocks take turns forwards and backwards.
  SHOAL_DEVICE Piece next_unit(Shared& shared) const {
    Piece piece;
    int32_t round = shared.round;
    for (; piece.rows == 0; ++round) {
      const int32_t number =
          round * schedule.blocks + (round % 2 == 0 ? block() : schedule.blocks - 1 - block());
      if (number >= schedule.numbers()) break;
      piece = schedule.whole(number);
    }
    sync_warp();
    if (lane_index() == 0) shared.round = round;
    return piece;
  }

  SHOAL_DEVICE void post(const Piece& piece, Task& task) const {
    for (int row = lane_index(); row < kRows; row += kWarpSize) {
      task.visible[row] = schedule.visible_keys(piece, row);
    }
    if constexpr (kHasWindow) task.window.set(piece, schedule, op.window.tokens);
    if (lane_index() != 0) return;
    static_cast<Piece&>(task) = piece;
    const int32_t visible = schedule.visible_keys(piece, piece.rows - 1);
    task.end_key = visible < piece.end_tile * kTileKeys ? visible : piece.end_tile * kTileKeys;
  }

  SHOAL_DEVICE void load(Shared& shared, const Task& task, Turns& turns) const {
    if (!task.has_keys()) return;
    Keys keys;
    KeyPlace places[Keys::kOwnRows];
    if constexpr (Keys::kTilesAhead > 0) {
      find_keys(task, task.first_key(), places);
      keys.fetch(op, places, task.end_key - task.first_key());
    }
    load_queries(shared, task, turns.query);
    for (int32_t key = task.first_key(); key < task.end_key; key += kTileKeys) {
      const int32_t wanted = key + Keys::kTilesAhead * kTileKeys;
      find_keys(task, wanted, places);
      Barrier& filled = shared.ring.acquire(turns.keys);
      keys.load(op, places, task.end_key - wanted, shared.stages[turns.keys.stage], filled);
      turns.keys.advance();
    }
  }

  SHOAL_DEVICE void load_queries(Shared& shared, const Task& task, Ring<1>::Turn& turn) const {
    using Fill = PanelFill<kRows, kWarpgroupSize>;
    Barrier& filled = shared.query_ring.acquire(turn);
    SHOAL_UNROLL_BY(1)
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int row = Fill::row(round);
      const int live = row < task.rows ? row : 0;
      const BF16* from = &op.query[task.token(live, schedule.group)]
                                  [task.head(live, schedule.group)][Fill::chunk() * 8];
      SHOAL_UNROLL
      for (int panel = 0; panel < Form::kKeyPanels; ++panel) {
        copy_async<kChunkBytes>(&shared.query[panel].at(row, Fill::chunk()),
                                from + panel * kPanelValues, row < task.rows);
      }
    }
    arrive_after_copies(filled);
    turn.advance();
  }

  // Rows past the task's keys get the place of one that it has.
  SHOAL_DEVICE void find_keys(const Task& task, int32_t first_key,
                              KeyPlace (&places)[Keys::kOwnRows]) const {
    if (first_key >= task.end_key) first_key = task.first_key();
    const auto find_in = [&](const auto& cache, const auto& pages, const auto& index_of_key) {
      SHOAL_UNROLL
      for (int own = 0; own < Keys::kOwnRows; ++own) {
        const int32_t key = first_key + Keys::row(own);
        places[own] =
            place_of(task, cache, pages, index_of_key(key < task.end_key ? key : first_key));
      }
    };
    if constexpr (kHasWindow) {
      if (first_key < schedule.window_keys) {
        return find_in(op.window.cache, op.sequences.window_pages, [&](int32_t key) {
          return task.window.position_of(key, schedule.window_keys);
        });
      }
    }
    find_in(op.cache, op.sequences.pages, [&](int32_t key) {
      if constexpr (kHasWindow) key -= schedule.window_keys;
      return kSharesRows && op.selected.data != nullptr ? selected_key(task, key)
                                                        : static_cast<uint32_t>(key);
    });
  }

  // MlaDecode::selected_key() in 32 bits.
  SHOAL_DEVICE uint32_t selected_key(const Task& task, uint32_t key) const {
    const int32_t* selected = op.selected[task.sequence.first_token].data;
    const uint32_t group = op.key_group;
    if (kHasWindow || group == 1) return selected[key];
    const uint32_t keys = task.visible[0];
    if (key >= keys - keys % group) return task.sequence.length - keys + key;
    return selected[key / group] * group + key % group;
  }

  // Unsigned 32-bit values let the compiler narrow slot_of's division.
  static SHOAL_DEVICE KeyPlace place_of(const Task& task, const ConstActivations<3>& cache,
                                        const View<const PageId, 1>& pages, uint32_t index) {
    const int64_t slot = slot_of(pages.data + task.sequence.first_page,
                                 static_cast<uint32_t>(cache.shape[1]), index);
    return {cache.data + slot * cache.shape[2] * Keys::kValueBytes, index, task.kv_head};
  }

  // Sums the piece, or each of its spans, with add_tile(key, running).
  SHOAL_DEVICE void sum(const Task& task, int first_row, int first_value,
                        const auto& add_tile) const {
    int32_t first = uniform(task.first_tile);
    do {
      const int32_t end = partials.fixed_spans ? first + kSpanTiles : task.end_tile;
      const int32_t end_key =
          uniform(end * kTileKeys < task.end_key ? end * kTileKeys : task.end_key);
      Running running;
      for (int32_t key = first * kTileKeys; key < end_key; key += kTileKeys) add_tile(key, running);
      finish(
          task,
          partials.fixed_spans ? ending_of_span(task, first / kSpanTiles) : ending_of_piece(task),
          first_row, first_value, running);
      first += kSpanTiles;
    } while (partials.fixed_spans && first < uniform(task.end_tile));
  }

  SHOAL_DEVICE void lead(Shared& shared, const Task& task, int first_row, Turns& turns) const {
    HeldQueries queries = {};
    if (task.has_keys()) {
      shared.query_ring.wait_until_filled(turns.query);
      if constexpr (!kIsWide) {
        hold_queries(shared, first_row, queries);
        release(shared.query_ring, turns.query);
      }
    }
    sum(task, first_row, 0, [&](int32_t key, Running& running) {
      Stage& stage = wait_for_stage(shared, turns);
      Scores scores;
      multiply_keys(shared, first_row, queries, stage, scores);
      if (kIsWide && key + kTileKeys >= task.end_key) release(shared.query_ring, turns.query);
      const int32_t ends[2] = {task.visible[first_row + row_of(0)] - key,
                               task.visible[first_row + row_of(1)] - key};
      scale_and_mask(scores, op.softmax_scale * std::numbers::log2e_v<float>, ends);
      if constexpr (kHasWindow) {
        if (key < schedule.window_keys) {
          task.window.mask(scores, {row_of(0), row_of(1)}, key, schedule.window_keys);
        }
      }
      TileWeights weights;
      weigh(scores, running.maximum, weights);
      if constexpr (kSharesRows) hand_over(shared.handover, turns.handover, weights, running);
      add_values(stage, 0, weights, running);
      release(shared.ring, turns.keys);
    });
  }

  SHOAL_DEVICE void follow(Shared& shared, const Task& task, Turns& turns) const {
    sum(task, 0, kOwnValues, [&](int32_t /*key*/, Running& running) {
      TileWeights weights;
      take_over(shared.handover, turns.handover, weights, running);
      add_values(wait_for_stage(shared, turns), kOwnValues, weights, running);
      release(shared.ring, turns.keys);
    });
  }

  // For a multiplier that has none of the task's rows.
  static SHOAL_DEVICE void sit_out(Shared& shared, const Task& task, Turns& turns) {
    if (!task.has_keys()) return;
    shared.query_ring.wait_until_filled(turns.query);
    release(shared.query_ring, turns.query);
    for (int32_t key = task.first_key(); key < task.end_key; key += kTileKeys) {
      shared.ring.wait_until_filled(turns.keys);
      release(shared.ring, turns.keys);
    }
  }

  static SHOAL_DEVICE void release(auto& ring, auto& turn) {
    ring.release(turn);
    turn.advance();
  }

  // The fence covers the queries too.
  static SHOAL_DEVICE Stage& wait_for_stage(Shared& shared, const Turns& turns) {
    shared.ring.wait_until_filled(turns.keys);
    fence_async_proxy();
    return shared.stages[turns.keys.stage];
  }

  static SHOAL_DEVICE void hand_over(Handover& to, Ring<1>::Turn& turn, const TileWeights& weights,
                                     const Running& running) {
    const int mine = thread_in_warpgroup();
    Barrier& filled = to.ring.acquire(turn);
    SHOAL_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const auto& terms = weights.terms[step];
      to.terms[step][mine] = {{terms[0], terms[1], terms[2], terms[3]}};
    }
    to.maximum[0][mine] = running.maximum[0];
    to.maximum[1][mine] = running.maximum[1];
    arrive(filled);
    turn.advance();
  }

  static SHOAL_DEVICE void take_over(Handover& from, Ring<1>::Turn& turn, TileWeights& weights,
                                     Running& running) {
    const int mine = thread_in_warpgroup();
    from.ring.wait_until_filled(turn);
    SHOAL_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Chunk terms = from.terms[step][mine];
      SHOAL_UNROLL
      for (int i = 0; i < 4; ++i) weights.terms[step][i] = terms.words[i];
    }
    weights.shrink[0] = raise_maximum(running.maximum[0], from.maximum[0][mine]);
    weights.shrink[1] = raise_maximum(running.maximum[1], from.maximum[1][mine]);
    release(from.ring, turn);
  }

  static SHOAL_DEVICE void hold_queries(Shared& shared, int first_row, HeldQueries& queries) {
    const int row = first_row + thread_in_warpgroup() / kWarpSize * 16;
    SHOAL_UNROLL
    for (int step = 0; step < static_cast<int>(std::extent_v<HeldQueries>); ++step) {
      shared.query[step / kPanelSteps].load_a(queries[step], row, step % kPanelSteps);
    }
  }

  static SHOAL_DEVICE void multiply_keys(Shared& shared, int first_row, const HeldQueries& queries,
                                         Stage& stage, Scores& scores) {
    begin_wgmmas();
    const Descriptor keys = stage[0].operand();
    SHOAL_UNROLL
    for (int step = 0; step < kQuerySteps; ++step) {
      const auto offset = [&](int rows) {
        return step / kPanelSteps * rows * kPanelBytes + step % kPanelSteps * kStepBytes;
      };
      if constexpr (kIsWide) {
        wgmma_bf16(scores, shared.query[0].operand(first_row) + offset(kRows),
                   keys + offset(kTileKeys), step > 0);
      } else {
        wgmma_bf16(scores, queries[step], keys + offset(kTileKeys), step > 0);
      }
    }
    commit_wgmmas();
    wait_for_wgmmas<0>();
    pin(scores);
  }

  static SHOAL_DEVICE void add_values(Stage& stage, int first_value, TileWeights& weights,
                                      Running& running) {
    add_to_totals(weights, running.total);
    SHOAL_UNROLL
    for (auto& values : running.values) {
      SHOAL_UNROLL
      for (int i = 0; i < kPartValues / 2; ++i) values[i] *= weights.shrink[i / 2 % 2];
    }
    pin(weights.terms);
    pin(running.values);
    begin_wgmmas();
    SHOAL_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      SHOAL_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int value = first_value + part * kPartValues;
        const auto& panel = stage[Form::kFirstValuePanel + value / kPanelValues];
        wgmma_bf16<true>(running.values[part], weights.terms[step],
                         panel.transposed_operand(step * 16), true);
      }
    }
    commit_wgmmas();
    wait_for_wgmmas<0>();
    pin(running.values);
  }

  // Calls visit(column, low, high) for this thread's pairs of values in one of its rows.
  static SHOAL_DEVICE void for_each_pair(Running& running, int half, const auto& visit) {
    SHOAL_UNROLL
    for (int part = 0; part < kParts; ++part) {
      SHOAL_UNROLL
      for (int i = 2 * half; i < kPartValues / 2; i += 4) {
        visit(part * kPartValues + i / 4 * 8, running.values[part][i], running.values[part][i + 1]);
      }
    }
  }

  // A thread reads back only what it wrote itself, so slots need no barrier.
  SHOAL_DEVICE void finish(const Task& task, const Ending& ending, int first_row, int first_value,
                           Running& running) const {
    const int column = first_value + place_in_wide_sum(lane_index(), 0).column;
    const int copy = first_value / kOwnValues * 4 + lane_index() % 4;
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      RowSum sum{running.maximum[half], warp_reduce<4>(running.total[half], Sum())};
      const int row = first_row + row_of(half);
      if (row >= task.rows) continue;
      SHOAL_UNROLL_BY(1)
      for (int step = 0; step < 2; ++step) {
        const int slot = step == 0 ? ending.joined_first : ending.joined_next;
        if (slot == kNoPartial) continue;
        const Join join(partials.sums_of(block(), slot, row)[copy], sum);
        sum = {join.maximum, join.total};
        const float* from = partials.values_of(block(), slot, row) + column;
        for_each_pair(running, half, [&](int at, float& low, float& high) {
          const FloatPair earlier = *reinterpret_cast<const FloatPair*>(from + at);
          low = join(earlier.low, low);
          high = join(earlier.high, high);
        });
      }
      if (ending.left_in != kNoPartial) {
        partials.sums_of(block(), ending.left_in, row)[copy] = sum;
        float* to = partials.values_of(block(), ending.left_in, row) + column;
        for_each_pair(running, half,
                      [&](int at, float low, float high) { store_pair(to + at, low, high); });
        continue;
      }
      BF16* to = &op.out[task.token(row, schedule.group)][task.head(row, schedule.group)][column];
      if constexpr (kHasWindow) {
        const WindowResult result(op.window, task, row, schedule.group, sum);
        for_each_pair(running, half, [&](int at, float low, float high) {
          const FloatPair pair = result(first_value + at, column - first_value, low, high);
          store_pair(to + at, pair.low, pair.high);
        });
      } else {
        const float inverse = sum.inverse();
        for_each_pair(running, half, [&](int at, float low, float high) {
          store_pair(to + at, low * inverse, high * inverse);
        });
      }
    }
  }
};

}  // namespace shoal::cuda
