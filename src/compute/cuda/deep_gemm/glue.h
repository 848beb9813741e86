#pragma once

// Our kernels that put arrays in the forms that DeepGEMM takes, and back.

#include "compute/cuda/moe/moe.h"
#include "compute/cuda/sm90/attention/tiling.h"
#include "compute/ops/index_ops.h"

namespace shoal::cuda::deep {

// A GEMM's input. Its width is a multiple of 128.
struct Operand {
  View<Fp8, 2> codes;     // [rows, columns]
  View<float, 2> scales;  // [runs, rows]
};

// The rows of an Operand that hold anything. With `tiles`, whose rows are kGroupTile's, row r of
// tile t is the operand's row 128 t + r and the sort's row first_row + r. Without, all are live.
struct LiveRows {
  const RowTile* tiles = nullptr;
  const int32_t* live_tiles = nullptr;
};

void launch_round_rows(Queue& queue, View<const BF16, 2> in, const Operand& out);
// `in` holds gate and then up.
void launch_glu(Queue& queue, View<const BF16, 2> in, const Glu& glu, const LiveRows& live,
                const Operand& out);
// The sort's row r is in[sources[r]], or in[r] if that is null. Codes that are in place stay.
void launch_gather_rows(Queue& queue, const RoundedRows& in, const int32_t* sources,
                        const LiveRows& live, const Operand& out);
// The sort's row r goes to out[targets[r]].
void launch_scatter_rows(Queue& queue, View<const BF16, 2> in, const int32_t* targets,
                         const LiveRows& live, View<BF16, 2> out);
// ends[g] = the row after group g's last, or for an empty group where it would start.
void launch_list_group_ends(Queue& queue, const LiveRows& live, View<int32_t, 1> ends);

// Each token's keys, in pages of kPageKeys. A token that keeps all of its keys gets one key of the
// reserved page instead.
struct PageTable {
  View<int32_t, 2> pages;
  int32_t* lengths = nullptr;
};

void launch_fill_page_table(Queue& queue, const TokenPass& pass, const IndexSelect& op,
                            const PageTable& table);

}  // namespace shoal::cuda::deep
