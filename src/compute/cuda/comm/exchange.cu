#include "base/error.h"
#include "compute/cuda/comm/exchange.h"
#include "compute/cuda/comm/messages.cuh"
#include "compute/cuda/moe/moe.h"

namespace shoal::cuda {
namespace {

// A thread for eight values of one row.
struct SumPartsKernel {
  static constexpr int kThreads = 128;

  View<const BF16, 3> parts;
  View<BF16, 2> out;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t column = (block_index().y * kThreads + thread_index()) * kVector;
    if (column >= out.shape[1]) return;
    Vector sum{};
    SHOAL_UNROLL_BY(4)
    for (int64_t rank = 0; rank < parts.shape[0]; ++rank) {
      add_scaled(sum, 1, load_vector(&parts[rank][row][column]));
    }
    store_vector(&out[row][column], sum);
  }
};

// A thread a logit.
struct JoinColumnsKernel {
  static constexpr int kThreads = 256;

  JoinColumns op;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t column = block_index().y * kThreads + thread_index();
    const int64_t width = op.parts.shape[2];
    if (column >= op.out.shape[1]) return;
    const int64_t rank = column / width;
    op.out[row][column] = op.parts[rank][row][column - first_of_part(rank, width, op.out.shape[1])];
  }
};

// A counting sort in one block, in which thread r also looks after rank r.
struct PlaceMessagesKernel {
  static constexpr int kThreads = kMaxExperts;

  struct Shared {
    BlockReducer<kThreads> block;
    RoundCount counts[kThreads];  // Each rank's; and then, where they start.
  };

  PackMessages op;

  SHOAL_DEVICE void run(Shared& shared) const {
    const int rank = thread_index();
    const int64_t choices = op.slots.shape[0] * op.slots.shape[1];
    shared.counts[rank] = {0, 0, 0};
    sync_block();
    for (int64_t choice = thread_index(); choice < choices; choice += kThreads)
      number_choice(op, choice, shared.counts);
    sync_block();

    const RoundCount count = shared.counts[rank];
    if (rank < op.counts.shape[0]) op.counts[rank] = count;
    const int32_t lower_choices = shared.block.scan(count.choices).before;
    const int32_t lower_packed = shared.block.scan(count.packed).before;
    if (rank < op.counts.shape[0])
      shared.counts[rank] = op.start_of(rank, {0, lower_choices, lower_packed});
    sync_block();
    for (int64_t choice = thread_index(); choice < choices; choice += kThreads)
      op.place(choice, shared.counts);
  }
};

// A thread for eight values of one token.
struct FillMessagesKernel {
  static constexpr int kThreads = 128;

  PackMessages op;
  View<const BF16, 2> in;
  bool power_of_two_scales;

  SHOAL_DEVICE void run() const {
    const int64_t token = block_index().x;
    const int64_t column = (block_index().y * kThreads + thread_index()) * kVector;
    fill_messages(op, in, power_of_two_scales, token, column, [&](int k) {
      const int32_t row = op.message_rows[token][k];
      return row == kNoMessage ? nullptr : op.messages[row].data;
    });
  }
};

// A block a message, which it reads once.
struct RelayMessagesKernel {
  static constexpr int kThreads = 256;

  struct Shared {
    int32_t rows[kMaxTopK];
  };

  RelayMessages op;

  SHOAL_DEVICE void run(Shared& shared) const {
    const int64_t message = block_index().x;
    if (const int k = thread_index(); k < op.rows.shape[1])
      op.rows[message][k] = shared.rows[k] = op.row_of(message, k);
    sync_block();
    const auto chunks = static_cast<int>(op.in.shape[1] / int64_t{sizeof(Chunk)});
    for (int i = thread_index(); i < chunks; i += kThreads) {
      const Chunk chunk = reinterpret_cast<const Chunk*>(op.in[message].data)[i];
      for (int k = 0; k < op.rows.shape[1]; ++k) {
        if (shared.rows[k] != kNoMessage)
          reinterpret_cast<Chunk*>(op.out[shared.rows[k]].data)[i] = chunk;
      }
    }
  }
};

// A thread an entry of each list.
struct ClearListsKernel {
  static constexpr int kThreads = 256;

  OpenMessages op;

  SHOAL_DEVICE void run() const {
    const int64_t index = item_index<kThreads>();
    if (index < op.slots.elements()) op.slots[index] = kNoSlot;
    if (index < op.places.elements()) op.places.data[index] = kNoSlot;
  }
};

// Block (part, slice).
struct OpenMessagesKernel {
  static constexpr int kThreads = 256;
  static constexpr int64_t kSliceMessages = 64;

  OpenMessages op;
  int32_t slices;

  SHOAL_DEVICE void run() const {
    op.open(op.part(static_cast<int32_t>(block_index().x)),
            static_cast<int32_t>(block_index().y) * kThreads + thread_index(), slices * kThreads);
  }
};

// A thread a choice.
struct CountSlotsKernel {
  static constexpr int kThreads = 256;

  CountSlots op;

  SHOAL_DEVICE void run() const {
    const int64_t index = item_index<kThreads>();
    if (index >= op.slots.elements()) return;
    const int32_t own = op.slots.data[index] - op.first_slot;
    if (own >= 0 && own < op.counts.shape[0]) atomic_add(&op.counts[own], 1);
  }
};

struct StoreExpertsKernel {
  static constexpr int kThreads = 256;

  StoreExperts op;

  SHOAL_DEVICE void run() const {
    const int64_t index = item_index<kThreads>();
    if (index >= op.experts.elements()) return;
    const int64_t top_k = op.experts.shape[1];
    op.record[op.tokens[index / top_k].slot][index % top_k] = op.experts.data[index];
  }
};

}  // namespace

void CudaExchangeOps::run(const SumParts& op) {
  const auto [ranks, rows, hidden] = op.parts.shape;
  queue_.begin_op("SumParts ({} ranks, {} rows, hidden {})", ranks, rows, hidden);
  launch(queue_, {rows, ceil_div(hidden / kVector, SumPartsKernel::kThreads)},
         SumPartsKernel{op.parts.as<BF16>(), op.out.as<BF16>()});
}

void CudaExchangeOps::run(const JoinColumns& op) {
  const auto [rows, vocab] = op.out.shape;
  queue_.begin_op("JoinColumns ({} ranks, {} rows, vocabulary {})", op.parts.shape[0], rows, vocab);
  launch(queue_, {rows, ceil_div(vocab, JoinColumnsKernel::kThreads)}, JoinColumnsKernel{op});
}

void CudaExchangeOps::run(const PackMessages& op) {
  const auto [tokens, top_k] = op.slots.shape;
  const int64_t ranks = op.counts.shape[0];
  queue_.begin_op("PackMessages ({} tokens, {} experts each, {} ranks)", tokens, top_k, ranks);
  if (ranks > PlaceMessagesKernel::kThreads) {
    throw invalid(fmt::format("experts on {} ranks are past CUDA's limit of {}", ranks,
                              PlaceMessagesKernel::kThreads),
                  "lower --tp-size");
  }
  launch(queue_, {1}, PlaceMessagesKernel{op});
  if (tokens == 0) return;
  launch(queue_, {tokens, ceil_div(op.format.hidden / kVector, FillMessagesKernel::kThreads)},
         FillMessagesKernel{op, op.in.as<BF16>(), queue_.power_of_two_scales});
}

void CudaExchangeOps::run(const RelayMessages& op) {
  queue_.begin_op("RelayMessages ({} messages, {} copies)", op.in.shape[0], op.out.shape[0]);
  launch(queue_, {op.in.shape[0]}, RelayMessagesKernel{op});
}

void CudaExchangeOps::run(const OpenMessages& op) {
  queue_.begin_op("OpenMessages (up to {} from each of {} ranks)", op.room.messages,
                  op.parts.shape[0]);
  launch_threads(queue_, std::max(op.slots.elements(), op.places.elements()), ClearListsKernel{op});
  const int64_t slices = ceil_div(op.room.messages, OpenMessagesKernel::kSliceMessages);
  launch(queue_, {op.parts.shape[0], slices}, OpenMessagesKernel{op, static_cast<int32_t>(slices)});
}

void CudaExchangeOps::run(const Combine& op) {
  queue_.begin_op("Combine ({} rows of a relay, hidden {})", op.out.shape[0], op.out.shape[1]);
  launch_combine(queue_, op);
}

void CudaExchangeOps::run(const CountSlots& op) {
  queue_.begin_op("CountSlots ({} choices, {} slots)", op.slots.elements(), op.counts.shape[0]);
  launch_threads(queue_, op.slots.elements(), CountSlotsKernel{op});
}

void CudaExchangeOps::run(const StoreExperts& op) {
  queue_.begin_op("StoreExperts ({} choices)", op.experts.elements());
  launch_threads(queue_, op.experts.elements(), StoreExpertsKernel{op});
}

}  // namespace shoal::cuda
