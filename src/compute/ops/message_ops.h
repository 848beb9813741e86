#pragma once

// The kernels that turn tokens into messages for other ranks' experts, and back into lists. A
// token's own rank does all of the numbering, so no other has to sort.

#include "base/arithmetic.h"
#include "compute/ops/moe_ops.h"

namespace shoal {

inline constexpr int32_t kNoMessage = kNoSlot;
inline constexpr int64_t kMostAddressed = INT16_MAX;  // Of expert slots, and of adapters.

// One entry of a token's address. Both numbers count within all that the token's rank sends to the
// slot's rank.
struct alignas(16) ExpertChoice {
  int16_t slot;
  int16_t adapter;  // The token's.
  float weight;
  int32_t place;    // Among the choices.
  int32_t message;  // kNoMessage unless this is the token's first choice on that rank.
};

// One token on its way: its values, their scales if they are FP8, and its address. All of a token's
// messages are alike.
struct MessageFormat {
  int64_t hidden = 0;
  DType type = DType::kF32;
  int64_t top_k = 0;

  constexpr int64_t scales() const { return type == DType::kFp8 ? ceil_div(hidden, kFp8Block) : 0; }
  constexpr int64_t scales_offset() const { return round_up(hidden * size_of(type), 16); }
  constexpr int64_t address_offset() const { return scales_offset() + round_up(4 * scales(), 16); }
  constexpr int64_t bytes() const {
    return address_offset() + top_k * int64_t{sizeof(ExpertChoice)};
  }
};

// What one rank has for another in a round. No initialisers: kernels keep these in shared memory.
struct RoundCount {
  int32_t messages;
  int32_t choices;
  int32_t packed;  // As `messages`. With relays a node's first rank has the node's, and others 0.
};

// Writes a message for each token and each rank, or each node, that holds a slot of its. They are
// grouped by destination, in any order within one. FP8 is rounded as a GEMM would round its input.
struct PackMessages {
  ConstActivations<2> in;        // [tokens, hidden]; there may be no tokens
  View<const int32_t, 2> slots;  // [tokens, top_k], dense, as are the weights and the last three
  View<const float, 2> weights;
  int32_t slots_per_rank = 0;
  View<const int32_t, 1> node_starts;  // [ranks]: its node's first rank. Null without relays.
  RoundCount room{};                   // Each rank's. With zeros, there are no gaps.
  MessageFormat format;
  View<std::byte, 2> messages;  // [enough, format.bytes()], dense
  View<RoundCount, 1> counts;   // [ranks]
  View<ExpertChoice, 2> addresses;
  View<int32_t, 2> message_rows;  // At a token's first choice for a destination, else kNoMessage.
  View<int32_t, 2> places;        // Each choice's, counting on from rank to rank; any for kNoSlot.
  RowAdapters adapters;           // Or null.

  // In what follows, a choice is token * top_k + k.
  constexpr int32_t rank_of(int64_t choice) const {
    return slots.data[choice] == kNoSlot ? -1 : slots.data[choice] / slots_per_rank;
  }
  constexpr int32_t destination_of(int64_t choice) const {
    const int32_t rank = rank_of(choice);
    return rank < 0 || node_starts.data == nullptr ? rank : node_starts[rank];
  }

  // What a choice adds to the counts: `packed` to its destination's, and the others to its rank's.
  // A token's first choice on a rank stands for all that it has there.
  constexpr RoundCount count_of(int64_t choice) const {
    const int32_t rank = rank_of(choice);
    if (rank < 0) return {0, 0, 0};
    const int32_t destination = destination_of(choice);
    const int64_t first = choice - choice % format.top_k;
    RoundCount count{1, 0, 1};
    for (int64_t other = first; other < first + format.top_k; ++other) {
      if (other < choice && rank_of(other) == rank) return {0, 0, 0};
      if (other < choice && destination_of(other) == destination) count.packed = 0;
      if (rank_of(other) == rank) ++count.choices;
    }
    return count;
  }

  // `before` has the counts as they were before this choice's `count` was added. No two calls write
  // to one place.
  constexpr void number(int64_t choice, RoundCount count, RoundCount before) const {
    message_rows.data[choice] = count.packed > 0 ? before.packed : kNoMessage;
    if (rank_of(choice) < 0) addresses.data[choice] = {kNoSlot, 0, 0, 0, kNoMessage};
    const auto adapter =
        static_cast<int16_t>(adapters.data != nullptr ? adapters[choice / format.top_k][0] : 0);
    for (int64_t other = choice, done = 0; done < count.choices; ++other) {
      if (rank_of(other) != rank_of(choice)) continue;
      addresses.data[other] = {static_cast<int16_t>(slots.data[other]), adapter,
                               weights.data[other], before.choices + static_cast<int32_t>(done++),
                               other == choice ? before.messages : kNoMessage};
    }
  }

  // Once all are numbered. `starts` has where each rank's `packed` and `choices` begin.
  constexpr void place(int64_t choice, const RoundCount* starts) const {
    const int32_t rank = rank_of(choice);
    places.data[choice] = rank < 0 ? 0 : starts[rank].choices + addresses.data[choice].place;
    if (message_rows.data[choice] != kNoMessage)
      message_rows.data[choice] += starts[destination_of(choice)].packed;
  }
  constexpr RoundCount start_of(int32_t rank, RoundCount lower_ranks) const {
    return room.packed > 0 ? RoundCount{0, rank * room.choices, rank * room.packed} : lower_ranks;
  }
};

// The ops below read what came from other ranks. After an abort that is garbage, so they check
// every number that they use.

// Copies each message that came for a node, once for each of its ranks that the address names.
struct RelayMessages {
  View<const std::byte, 2> in;            // [messages, bytes], dense and by origin
  View<const ExpertChoice, 2> addresses;  // [messages, top_k], inside `in`
  View<const int32_t, 1> ends;            // [origins]: of each one's messages
  View<const int32_t, 2> starts;          // [origins, the node's ranks]: rows of `out`
  int32_t first_slot = 0;                 // The node's.
  int32_t slots_per_rank = 0;
  View<std::byte, 2> out;  // [copies, bytes], dense
  View<int32_t, 2> rows;   // [messages, top_k], dense: each copy's row of `out`, or kNoMessage

  constexpr int32_t row_of(int64_t message, int64_t k) const {
    const ExpertChoice choice = addresses[message][k];
    if (choice.message < 0 || choice.slot < first_slot) return kNoMessage;
    const int32_t rank = (choice.slot - first_slot) / slots_per_rank;
    if (rank >= starts.shape[1]) return kNoMessage;
    int64_t origin = 0;
    while (ends[origin] <= message) ++origin;
    const int64_t row = int64_t{starts[origin][rank]} + choice.message;
    return row < out.shape[0] ? static_cast<int32_t>(row) : kNoMessage;
  }
};

// Where one rank's messages lie in an inbox, and its choices in the lists.
struct InboxPart {
  int32_t first_message;
  int32_t messages;
  int32_t first_choice;
  int32_t choices;
};

// Lists an inbox's choices for RunExperts, which reads the values in place, and for the Combine
// that sums each message's results. Entries that nothing fills get kNoSlot.
struct OpenMessages {
  View<const ExpertChoice, 2> addresses;  // [messages, top_k], inside the inbox
  View<const float, 2> inbox_scales;      // [messages, format.scales()], likewise
  View<const InboxPart, 1> parts;         // If its data is null, each has `room`, and these counts.
  const RoundCount* counts = nullptr;
  RoundCount room{};  // No part has more.
  int32_t first_slot = 0;
  int32_t slots_per_rank = 0;
  View<int32_t, 1> slots;     // [choices]
  View<int32_t, 1> rows;      // [choices]: each one's message
  View<int32_t, 2> places;    // [messages, top_k], dense: in `slots`, or kNoSlot if it is elsewhere
  View<float, 2> weights;     // [messages, top_k], dense
  View<float, 2> scales;      // [messages, format.scales()], dense
  View<int32_t, 1> adapters;  // [choices] or null

  constexpr InboxPart part(int32_t index) const {
    if (parts.data != nullptr) return parts[index];
    const RoundCount count = counts[index];
    return {index * room.messages, within(count.messages, room.messages), index * room.choices,
            within(count.choices, room.choices)};
  }
  // By value, since std::clamp's references would give a kernel a stack.
  static constexpr int32_t within(int32_t count, int32_t most) {
    return count < 0 ? 0 : (count < most ? count : most);
  }

  // Calls with each `first` under `step` share the work of a part.
  constexpr void open(InboxPart part, int32_t first, int32_t step) const {
    const auto top_k = static_cast<int32_t>(places.shape[1]);
    for (int32_t i = first; i < part.messages * top_k; i += step) {
      const int32_t row = part.first_message + i / top_k;
      const ExpertChoice choice = addresses[row][i % top_k];
      const bool is_here = choice.slot >= first_slot && choice.slot - first_slot < slots_per_rank &&
                           choice.place >= 0 && choice.place < part.choices;
      places[row][i % top_k] = is_here ? part.first_choice + choice.place : kNoSlot;
      weights[row][i % top_k] = choice.weight;
      if (!is_here) continue;
      slots[part.first_choice + choice.place] = choice.slot;
      rows[part.first_choice + choice.place] = row;
      if (adapters.data != nullptr) adapters[part.first_choice + choice.place] = choice.adapter;
    }
    const auto runs = static_cast<int32_t>(scales.shape[1]);
    for (int32_t i = first; i < part.messages * runs; i += step) {
      const int32_t row = part.first_message + i / runs;
      scales[row][i % runs] = inbox_scales[row][i % runs];
    }
  }
};

}  // namespace shoal
