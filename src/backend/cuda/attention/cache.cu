// Kernels that write the cache or list its entries.

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/kernel/norm.cuh"
#include "backend/cuda/kernel/reduce.cuh"

namespace shoal::cuda {
namespace {

SHOAL_DEVICE void rotate(float& a, float& b, float cos, float sin) {
  const float rotated_a = a * cos - b * sin;
  b = a * sin + b * cos;
  a = rotated_a;
}

// A block a token.
struct MlaStoreKernel {
  static constexpr int kThreads = 256;
  static constexpr int kRopeVectors = kMlaRope / kVector;
  static_assert(kThreads * kVector >= kMlaLatent);
  using Shared = BlockReducer<kThreads>;

  const StepToken* tokens;
  View<BF16, 3> query;
  View<const BF16, 2> compressed;
  const float* gain;
  float epsilon;
  RopeTable rope;
  BF16* cache;

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t row = block_index().x;
    const BF16* in = compressed[row].data;
    BF16* entry = cache + tokens[row].slot * (kMlaLatent + kMlaRope);

    const int column = thread_index() * kVector;
    const Vector latent = column < kMlaLatent ? load_vector(in + column) : Vector{};
    const float scale =
        inverse_rms(block.reduce(sum_of_squares(latent), Sum()), kMlaLatent, epsilon);
    if (column < kMlaLatent) store_vector(entry + column, normalized(latent, scale, gain + column));

    // The key counts as one more head.
    const int64_t heads = query.shape[1];
    const float* cos = rope[tokens[row].position].data;
    for (int item = thread_index(); item < (heads + 1) * kRopeVectors; item += kThreads) {
      const int head = item / kRopeVectors;
      const int first = item % kRopeVectors * kVector;
      BF16* to = head < heads ? &query[row][head][kMlaNope + first] : entry + kMlaLatent + first;
      Vector values = load_vector(head < heads ? to : in + kMlaLatent + first);
      SHOAL_UNROLL
      for (int i = 0; i < kVector; i += 2) {
        const int angle = (first + i) / 2;
        rotate(values.at[i], values.at[i + 1], cos[angle], cos[kMlaRope / 2 + angle]);
      }
      store_vector(to, values);
    }
  }
};

// A block a token.
struct GqaStoreKernel {
  static constexpr int kThreads = 256;

  const StepToken* tokens;
  View<BF16, 3> query;
  View<const BF16, 3> key;
  View<const BF16, 3> value;
  RopeTable rope;
  BF16* cache;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const auto heads = static_cast<int>(query.shape[1]);
    const auto kv_heads = static_cast<int>(key.shape[1]);
    const auto width = static_cast<int>(key.shape[2]);
    const int half = width / 2;
    const int key_values = kv_heads * width;
    BF16* entry = cache + tokens[row].slot * 2 * key_values;
    const float* cos = rope[tokens[row].position].data;

    // Keys follow the query heads. A thread takes eight pairs.
    for (int i = thread_index() * kVector; i < (heads + kv_heads) * half; i += kThreads * kVector) {
      const int head = i / half;
      const int first = i % half;
      const int64_t kv_head = head - heads;
      BF16* to = kv_head < 0 ? &query[row][head][first] : entry + kv_head * width + first;
      const BF16* from = kv_head < 0 ? to : &key[row][kv_head][first];
      Vector a = load_vector(from);
      Vector b = load_vector(from + half);
      SHOAL_UNROLL
      for (int j = 0; j < kVector; ++j) {
        rotate(a.at[j], b.at[j], cos[first + j], cos[half + first + j]);
      }
      store_vector(to, a);
      store_vector(to + half, b);
    }
    for (int i = thread_index() * kVector; i < key_values; i += kThreads * kVector) {
      copy_vector(entry + key_values + i, &value[row][i / width][i % width]);
    }
  }
};

// An entry's number fits 32 bits: 2^31 entries of MLA's 1,152 bytes are more than a GPU holds.
struct ListSlotsKernel {
  static constexpr int kThreads = 256;

  const PageId* pages;
  int64_t page_size;
  View<int32_t, 1> slots;

  SHOAL_DEVICE void run() const {
    const int64_t position = item_index<kThreads>();
    if (position >= slots.shape[0]) return;
    slots[position] = static_cast<int32_t>(slot_of(pages, page_size, position));
  }
};

}  // namespace

void launch_mla_store(Queue& queue, const MlaStore& op) {
  launch(queue, {op.tokens.shape[0]},
         MlaStoreKernel{op.tokens.data, op.query.as<BF16>(), op.compressed.as<BF16>(), op.gain.data,
                        op.epsilon, op.rope, op.cache.as<BF16>().data});
}

void launch_gqa_store(Queue& queue, const GqaStore& op) {
  launch(queue, {op.tokens.shape[0]},
         GqaStoreKernel{op.tokens.data, op.query.as<BF16>(), op.key.as<BF16>(), op.value.as<BF16>(),
                        op.rope, op.cache.as<BF16>().data});
}

void launch_list_slots(Queue& queue, const PageId* pages, int64_t page_size,
                       View<int32_t, 1> slots) {
  launch_threads(queue, slots.shape[0], ListSlotsKernel{pages, page_size, slots});
}

}  // namespace shoal::cuda
