#pragma once

// The parts of the GPU benchmark. Each prints a line a case. Those for GEMMs take the shapes of the
// options' model, and those for windows and streams DeepSeek-V4's, and the others DeepSeek-R1's,
// unless they name a model.

#include "bench/gpu/batch.h"
#include "bench/gpu/comparison.h"
#include "bench/gpu/stopwatch.h"

namespace shoal::bench {

void time_dense(const Stopwatch& watch, Comparison& peers);
void time_grouped(const Stopwatch& watch, Comparison& peers);
void time_moe_layer(const Stopwatch& watch);
void time_gguf(const Stopwatch& watch);
void time_exchange(const Stopwatch& watch);
void sweep_tiles(const Stopwatch& watch);

void time_mla_decode(const Stopwatch& watch);
void time_mla_prefill(const Stopwatch& watch, Comparison& peers);
void time_grouped_query(const Stopwatch& watch, Comparison& peers);
Line time_gqa(const Stopwatch& watch, const Batch& batch, const GqaWorkload& call, bool fp8,
              bool fa3 = false);
void time_sparse_attention(const Stopwatch& watch, Comparison& peers);

void time_window_attention(const Stopwatch& watch);
void time_window_writes(const Stopwatch& watch);

void time_norms(const Stopwatch& watch);
void time_streams(const Stopwatch& watch);

void time_recurrences(const Stopwatch& watch);
void time_hybrid_attention(const Stopwatch& watch);
void time_hybrid_rows(const Stopwatch& watch);
void time_narrow_experts(const Stopwatch& watch);

void time_offloaded_experts(const Stopwatch& watch);
void time_offloaded_step(const Stopwatch& watch);

void time_decode_step(const Stopwatch& watch);
void time_deterministic_step(const Stopwatch& watch);
void time_shard_step(const Stopwatch& watch);
void time_v4_step(const Stopwatch& watch);
void time_sparse_layer(const Stopwatch& watch);

}  // namespace shoal::bench
