// Stand-ins for FlashAttention-3's launchers. They refuse what its source forbids, and compute
// plainly from the same fields, with the same addressing, as its kernels.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/number_formats.h"
#include "compute/cuda/emulator/gpu.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/fa3/launchers.h"

namespace shoal::cuda::fa3 {
namespace {

using Params = Flash_fwd_params;

#define FA3_RULE(rule) ((rule) ? void() : throw failure("FlashAttention-3 needs " #rule))

// Both TMA and its 16-byte cp.async need this.
bool is_aligned(const void* data, std::initializer_list<int64_t> strides) {
  return data != nullptr && reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(strides, [](int64_t step) {
           return step % 8 == 0 && step >= 0 && step < int64_t{1} << 39;
         });
}

void check_common(const Params& p, int key_width, int value_width) {
  FA3_RULE(p.d == key_width && p.dv == value_width && p.v_dim_stride == 1);
  FA3_RULE(p.is_bf16 && p.is_causal && p.window_size_right == 0 && p.softcap == 0);
  FA3_RULE(p.b > 0 && p.total_q > 0 && p.h_k > 0 && p.h % p.h_k == 0 && p.h < 1 << 16);
  FA3_RULE(p.num_sm > 0 && p.num_sm <= machine().multiprocessors);
  FA3_RULE(p.softmax_lse_ptr != nullptr && p.tile_count_semaphore != nullptr);
  FA3_RULE(is_aligned(p.q_ptr, {p.q_row_stride, p.q_head_stride, p.q_batch_stride}));
  FA3_RULE(is_aligned(p.k_ptr, {p.k_row_stride, p.k_head_stride, p.k_batch_stride}));
  FA3_RULE(is_aligned(p.v_ptr, {p.v_row_stride, p.v_head_stride, p.v_batch_stride}));
  FA3_RULE(is_aligned(p.o_ptr, {p.o_row_stride, p.o_head_stride, p.o_batch_stride}));
}

void check_paged(const Params& p) {
  FA3_RULE(p.page_table != nullptr && p.page_size > 0 && p.num_pages > 0 && !p.pagedkv_tma);
  FA3_RULE(p.cu_seqlens_q != nullptr && p.seqused_k != nullptr && p.cu_seqlens_k == nullptr);
  FA3_RULE(p.num_splits == 1);
  FA3_RULE(p.varlen_sort_batches);  // Its scheduler's template always reads the sorted order.
  for (const int* list : {p.num_splits_dynamic_ptr, p.num_m_blocks_ptr, p.varlen_batch_idx_ptr,
                          p.num_nheads_in_l2_ptr}) {
    FA3_RULE(is_aligned(list, {}));
  }
}

const BF16* row_of(const void* data, int64_t offset) {
  return static_cast<const BF16*>(data) + offset;
}

float dot(const BF16* left, const BF16* right, int width) {
  float sum = 0;
  for (int i = 0; i < width; ++i) sum += to_float(left[i]) * to_float(right[i]);
  return sum;
}

// One token and head of sequence `b`.
struct Pair {
  int b;
  int token;
  int head;
  int visible;  // Keys.
};

void for_each_pair(const Params& p, const std::function<void(const Pair&)>& visit) {
  for (int b = 0; b < p.b; ++b) {
    const int first = p.cu_seqlens_q != nullptr ? p.cu_seqlens_q[b] : 0;
    const int tokens = p.seqused_q != nullptr ? p.seqused_q[b] : p.seqlen_q;
    const int keys = (p.seqused_k != nullptr ? p.seqused_k[b] : p.seqlen_k) -
                     (p.leftpad_k != nullptr ? p.leftpad_k[b] : 0);
    FA3_RULE(tokens <= p.seqlen_q && first + tokens <= p.total_q);
    for (int i = 0; i < tokens * p.h; ++i) {
      visit({b, first + i / p.h, i % p.h, std::max(keys - tokens + i / p.h + 1, 0)});
    }
  }
}

std::vector<float> attend_keys(const Params& p, const Pair& pair) {
  const int64_t kv_head = pair.head / (p.h / p.h_k);
  std::vector<float> scores;
  std::vector<const BF16*> values;
  for (int key = 0; key < pair.visible; ++key) {
    int64_t row = key;
    int64_t page = 0;
    if (p.page_table != nullptr) {
      row += p.leftpad_k != nullptr ? p.leftpad_k[pair.b] : 0;
      page = p.page_table[pair.b * p.page_table_batch_stride + row / p.page_size];
      row %= p.page_size;
    }
    values.push_back(row_of(
        p.v_ptr, page * p.v_batch_stride + row * p.v_row_stride + kv_head * p.v_head_stride));
    const float score = dot(
        row_of(p.q_ptr, pair.token * p.q_row_stride + pair.head * p.q_head_stride),
        row_of(p.k_ptr, page * p.k_batch_stride + row * p.k_row_stride + kv_head * p.k_head_stride),
        p.d);
    scores.push_back(machine().has("wrong-fa3") ? -score : score * p.scale_softmax);
  }
  std::vector<float> out(p.dv);
  if (scores.empty()) return out;
  const float most = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - most);
  const float sum = std::reduce(scores.begin(), scores.end());
  for (size_t key = 0; key < scores.size(); ++key) {
    for (int i = 0; i < p.dv; ++i) out[i] += scores[key] / sum * to_float(values[key][i]);
  }
  return out;
}

void write_output(const Params& p, const Pair& pair, const std::vector<float>& values) {
  BF16* out =
      static_cast<BF16*>(p.o_ptr) + pair.token * p.o_row_stride + pair.head * p.o_head_stride;
  std::ranges::transform(values, out, to_bf16);
  static_cast<float*>(p.softmax_lse_ptr)[int64_t{pair.head} * p.total_q + pair.token] = NAN;
}

void schedule(const Params& p) {
  *p.tile_count_semaphore = 0;
  for (int b = 0; b < p.b; ++b) {
    p.num_splits_dynamic_ptr[b] = 1;
    p.num_m_blocks_ptr[b] = p.varlen_batch_idx_ptr[b] = p.num_nheads_in_l2_ptr[b] = -1;
  }
}

void attend_all(const Params& p) {
  if (machine().has("faulting-fa3")) throw failure("an illegal memory access");
  if (p.page_table != nullptr) schedule(p);
  FA3_RULE(std::exchange(*p.tile_count_semaphore, -1) == 0);
  for_each_pair(p, [&](const Pair& pair) { write_output(p, pair, attend_keys(p, pair)); });
}

void enqueue_library(const Params& params, cudaStream_t stream, int kernels) {
  const std::scoped_lock lock(Gpu::instance().lock);
  machine().launches += kernels;
  Gpu::instance().enqueue(stream, [params] {
    if (machine().computes) attend_all(params);
  });
  stream->ends_in_kernel = true;
}

}  // namespace

void gqa(Params& params, cudaStream_t stream) {
  check_common(params, 128, 128);
  check_paged(params);
  enqueue_library(params, stream, 2);
}

void mla_prefill(Params& params, cudaStream_t stream) {
  check_common(params, 192, 128);
  FA3_RULE(params.page_table == nullptr && params.cu_seqlens_q == nullptr &&
           params.num_splits == 1);
  enqueue_library(params, stream, 1);
}

}  // namespace shoal::cuda::fa3
