#pragma once

// Each compares a few of a kernel's outputs with sums made on the host from that kernel's inputs,
// and throws if one is wrong. So a peer that is wrongly launched gives no time.

#include "bench/gpu/peers/deep_gemm.h"
#include "bench/gpu/peers/flashinfer.h"
#include "bench/gpu/peers/product.h"
#include "bench/gpu/peers/stream.h"

namespace shoal::bench {

void check_rounding(Stream& stream, const BF16* in, const RoundedInput& out, bool swiglu);
void check_product(Stream& stream, const Product& op);
void check_scores(Stream& stream, const deep::IndexCall& op);
// The keys are read from what they were joined from: see join_keys().
void check_attention(Stream& stream, const PromptAttention& op, const BF16* expanded,
                     const BF16* rope);

}  // namespace shoal::bench
