// Kernels that write the caches or list their entries.

#include <algorithm>

#include "compute/cuda/attention/attention.h"
#include "compute/cuda/attention/entries.cuh"

namespace shoal::cuda {
namespace {

// Blocks (x, y) take token x. The first norms the latent, and any others rotate.
struct MlaStoreKernel {
  static constexpr int kThreads = 128;
  static constexpr int kRopeVectors = kMlaRope / kVector;
  static_assert(kThreads * kVector >= kMlaLatent);
  using Shared = BlockReducer<kThreads>;

  const StepToken* tokens;
  View<BF16, 3> query;
  View<const BF16, 2> compressed;
  const float* gain;
  float epsilon;
  RopeTable rope;
  KvLayer cache;

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(gain, kMlaLatent); }

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t row = block_index().x;
    const BF16* in = compressed[row].data;
    const StepToken token = tokens[row];
    const EntryWriter entry(cache, Fp8Entry::mla(kMlaLatent, rope.shape[1]), token.slot);
    if (block_index().y == 0) {
      const int column = thread_index() * kVector;
      const bool live = column < kMlaLatent;  // Whole warps.
      const Vector latent = live ? load_vector(in + column) : Vector{};
      const Vector gains = live ? load_vector(gain + column) : Vector{};
      const float scale =
          inverse_rms(block.reduce(sum_of_squares(latent), Sum()), kMlaLatent, epsilon);
      if (live) entry.write<kRunLanes>(true, 0, column, normalized(latent, scale, gains));
      return;
    }

    // The key counts as one more head.
    const int64_t heads = query.shape[1];
    const int item = (static_cast<int>(block_index().y) - 1) * kThreads + thread_index();
    const int head = item / kRopeVectors;
    const int first = item % kRopeVectors * kVector;
    if (head > heads) return;
    BF16* to =
        head < heads ? &query[row][head][query.shape[2] - kMlaRope + first] : entry.plain() + first;
    const Vector values = load_vector(head < heads ? to : in + kMlaLatent + first);
    store_vector(to, rotate_interleaved<kMlaRope>(values, rope[token.position].data, first));
  }
};

// A thread's place when each token has `vectors` vectors of `Width`. Threads past the end repeat
// the last token's work, since their warp needs them, and write nothing.
template <int Threads, int Width>
struct VectorPlace {
  static constexpr int kLanes = Width / kVector;

  SHOAL_DEVICE VectorPlace(int64_t tokens, int64_t vectors)
      : live(item_index<Threads>() / kLanes < tokens * vectors),
        row(live ? item_index<Threads>() / kLanes / vectors : tokens - 1),
        vector(item_index<Threads>() / kLanes % vectors),
        first(thread_index() % kLanes * kVector) {}

  bool live;
  int64_t row;
  int64_t vector;
  int first;
};

// A token's vectors are its queries, then its keys, then its values.
template <int Width>
struct GqaStoreKernel {
  static constexpr int kThreads = 128;
  using Place = VectorPlace<kThreads, Width>;

  View<const StepToken, 1> tokens;
  View<BF16, 3> query;
  View<const BF16, 3> key;
  View<const BF16, 3> value;
  RopeTable rope;
  KvLayer cache;

  constexpr int64_t vectors() const { return query.shape[1] + 2 * key.shape[1]; }

  SHOAL_DEVICE void run() const {
    const auto [live, row, vector, first] = Place(tokens.shape[0], vectors());
    const int64_t kv_heads = key.shape[1];
    const int64_t stored = vector - query.shape[1];
    const BF16* from = stored < 0          ? query[row][vector].data
                       : stored < kv_heads ? key[row][stored].data
                                           : value[row][stored - kv_heads].data;
    const Vector values = live ? load_vector(from + first) : Vector{};
    const auto turning = static_cast<int>(rope.shape[1]);
    const Vector turned =
        rotate_half_split(values, rope[tokens[row].position].data, first, turning);
    const Vector rotated = first < turning ? turned : values;
    if (live && stored < 0) store_vector(&query[row][vector][first], rotated);
    const Vector kept = stored < kv_heads ? rotated : values;
    EntryWriter(cache, Fp8Entry::gqa(kv_heads, Width), tokens[row].slot)
        .write<std::min(Place::kLanes, kRunLanes)>(live && stored >= 0, stored, first, kept);
  }
};

// A warp for each of a token's heads, and one for its key.
struct WindowStoreKernel {
  static constexpr int kThreads = 128;

  WindowStore op;
  View<BF16, 3> query;
  View<const BF16, 2> key;

  constexpr int64_t vectors() const { return query.shape[1] + 1; }

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(op.gain.data, kWindowWidth); }

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t head = (block_index().y * kThreads + thread_index()) / kWarpSize;
    if (head >= vectors()) return;
    const bool is_key = head == query.shape[1];
    const StepToken token = op.tokens[row];
    WindowVector values(is_key ? key[row].data : query[row][head].data);
    if (is_key || op.norms_query) values.norm(is_key ? op.gain.data : nullptr, op.epsilon);
    values.rotate(op.rope[token.position].data);
    if (is_key) return values.store(op.window, token.window_slot);
    values.store(query[row][head].data);
  }
};

// A token's vectors are its queries, then its key if there is one.
struct IndexStoreKernel {
  static constexpr int kThreads = 128;
  using Place = VectorPlace<kThreads, kIndexWidth>;

  IndexStore op;
  View<const BF16, 3> query;
  View<const BF16, 2> key;

  constexpr int64_t vectors() const { return query.shape[1] + (key.data != nullptr ? 1 : 0); }

  SHOAL_DEVICE void run() const {
    const auto [live, row, head, first] = Place(query.shape[0], vectors());
    const bool is_key = head == query.shape[1];
    Vector values = load_vector((is_key ? key[row].data : query[row][head].data) + first);
    if (key.data != nullptr) {
      const Vector normed = layer_norm(values, first);
      if (is_key) values = normed;
    }

    if (op.rope.shape[1] > 0) {
      const float* cos = op.rope[op.tokens[row].position].data;
      const Vector rotated = op.pairing == Pairing::kInterleaved
                                 ? rotate_interleaved<kMlaRope>(values, cos, first % kMlaRope)
                                 : rotate_half_split(values, cos, first % kMlaRope, kMlaRope);
      if (first - first % kMlaRope == op.first_rotated) values = rotated;
    }
    hadamard(values);

    const float scale = power_of_two_scale_of<Place::kLanes>(values.at);
    if (!live) return;
    const int64_t slot = op.tokens[row].slot;
    std::byte* codes = is_key ? op.cache.keys.data + slot * kIndexWidth
                              : op.query_codes.data + (row * query.shape[1] + head) * kIndexWidth;
    store_codes(codes + first, values, scale);
    if (first != 0) return;
    if (is_key) {
      op.cache.scales.data[slot] = scale;
    } else {
      op.head_weights[row][head] *= scale;
    }
  }

  SHOAL_DEVICE Vector layer_norm(Vector values, int first) const {
    float sum = 0;
    SHOAL_UNROLL
    for (const float value : values.at) sum += value;
    const float mean = warp_reduce<Place::kLanes>(sum, Sum()) / kIndexWidth;
    SHOAL_UNROLL
    for (float& value : values.at) value -= mean;
    const float squares = warp_reduce<Place::kLanes>(sum_of_squares(values), Sum());
    values = normalized(values, inverse_rms(squares, kIndexWidth, op.epsilon),
                        load_vector(&op.gain[first]));
    add_scaled(values, 1, load_vector(&op.bias[first]));
    return values;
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

template <class Kernel>
void launch_vectors(Queue& queue, int64_t tokens, const Kernel& kernel) {
  launch_threads(queue, tokens * kernel.vectors() * Kernel::Place::kLanes, kernel);
}

template <int Width>
void launch_gqa_store(Queue& queue, const GqaStore& op) {
  launch_vectors(queue, op.tokens.shape[0],
                 GqaStoreKernel<Width>{op.tokens, op.query.as<BF16>(), op.key.as<BF16>(),
                                       op.value.as<BF16>(), op.rope, op.cache});
}

}  // namespace

void launch_mla_store(Queue& queue, const MlaStore& op) {
  const int64_t rotated = (op.query.shape[1] + 1) * op.rope.shape[1] / kVector;
  launch(queue, {op.tokens.shape[0], 1 + ceil_div(rotated, MlaStoreKernel::kThreads)},
         MlaStoreKernel{op.tokens.data, op.query.as<BF16>(), op.compressed.as<BF16>(), op.gain.data,
                        op.epsilon, op.rope, op.cache});
}

void launch_gqa_store(Queue& queue, const GqaStore& op) {
  if (op.query.shape[2] == 64) return launch_gqa_store<64>(queue, op);
  op.query.shape[2] == 128 ? launch_gqa_store<128>(queue, op) : launch_gqa_store<256>(queue, op);
}

void launch_window_store(Queue& queue, const WindowStore& op) {
  const WindowStoreKernel kernel{op, op.query.as<BF16>(), op.key.as<BF16>()};
  launch(queue,
         {op.tokens.shape[0], ceil_div(kernel.vectors() * kWarpSize, WindowStoreKernel::kThreads)},
         kernel);
}

void launch_index_store(Queue& queue, const IndexStore& op) {
  launch_vectors(queue, op.tokens.shape[0],
                 IndexStoreKernel{op, op.query.as<BF16>(), op.key.as<BF16>()});
}

void launch_list_slots(Queue& queue, const PageId* pages, int64_t page_size,
                       View<int32_t, 1> slots) {
  launch_threads(queue, slots.shape[0], ListSlotsKernel{pages, page_size, slots});
}

}  // namespace shoal::cuda
