#pragma once

// The parts of the GPU benchmark, on DeepSeek-R1's shapes. Each prints a line a case.

#include "bench/gpu/stopwatch.h"

namespace shoal::bench {

void time_dense(const Stopwatch& watch);
void time_grouped(const Stopwatch& watch);
void time_moe_layer(const Stopwatch& watch);

void time_mla_decode(const Stopwatch& watch);
void time_mla_prefill(const Stopwatch& watch);
void time_sparse_attention(const Stopwatch& watch);

void time_decode_step(const Stopwatch& watch);
void time_deterministic_step(const Stopwatch& watch);
void time_shard_step(const Stopwatch& watch);

}  // namespace shoal::bench
