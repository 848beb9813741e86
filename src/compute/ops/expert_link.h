#pragma once

// A round is one trip of tokens to their experts' ranks and back. docs/layouts.md has the design.

#include <algorithm>
#include <functional>

#include "base/range.h"
#include "compute/ops/message_ops.h"

namespace shoal {

struct RoundShape {
  MessageFormat format;
  DType type = DType::kF32;  // Of replies.
  int64_t ranks = 1;
  int64_t slots_per_rank = 1;
  int64_t tokens = 0;  // The most that a rank sends.
  // A message gets one reply, its results' weighted sum. Otherwise each choice gets its own row.
  bool sums = true;
  bool low_latency = false;
  int64_t origins = 0;     // The most ranks that one relay serves. 0: messages go straight.
  int64_t node_ranks = 1;  // With relays, the most that a node has.

  bool relays() const { return origins > 0; }
  // The most that one token can have on one rank.
  int64_t choices() const { return std::min(format.top_k, slots_per_rank); }
  // What so many tokens of one rank may send to another.
  RoundCount room_for(int64_t most_tokens) const {
    const auto most = static_cast<int32_t>(most_tokens);
    return {most, static_cast<int32_t>(most * choices()), most};
  }
  int64_t replies_to(RoundCount count) const { return sums ? count.messages : count.choices; }
};

// What OpenMessages and RunExperts write. It is in use only within serve(), so all links share one.
struct InboxLists {
  View<int32_t, 1> slots;
  View<int32_t, 1> rows;
  View<int32_t, 2> places;
  View<float, 2> weights;
  View<float, 2> scales;
  Activations<2> results;     // Null where they are the replies.
  View<int32_t, 1> adapters;  // Null unless experts have any.
};

struct RoundBuffers {
  RoundShape shape;
  int64_t rank = 0;

  // The rows, in the order of their use. A relay's are null if there are none.
  View<std::byte, 2> outgoing, relay_inbox, relay_outgoing;
  View<std::byte, 2> inbox;
  Activations<2> replies, relay_returned, relay_replies;
  Activations<2> returned;

  View<RoundCount, 1> sent;      // [ranks]
  View<RoundCount, 2> received;  // [ranks, node_ranks]
  View<ExpertChoice, 2> addresses;
  View<int32_t, 2> message_rows;
  View<int32_t, 2> places;
  View<InboxPart, 1> parts;
  View<int32_t, 1> node_starts;
  View<int32_t, 1> relay_ends_and_starts;
  View<int32_t, 2> relay_rows;
  InboxLists lists;
};

// This rank's tokens in a round. There may be none. The views must last until it ends.
struct Dispatch {
  ConstActivations<2> in;
  View<const int32_t, 2> slots;
  View<const float, 2> weights;
  int64_t most_tokens = 0;  // On any rank.
  bool overlaps = false;    // Another half-batch has work to do meanwhile.
  RowAdapters adapters;
};

// Is given all of the op but its weights, and of its taps only the adapters.
using Experts = std::function<void(const RunExperts&)>;

// A round is these three calls. Work between two of them overlaps a transfer.
class ExpertLink {
 public:
  virtual ~ExpertLink() = default;
  virtual void dispatch(const Dispatch& tokens) = 0;
  // Waits for all ranks' tokens, gives them to `experts` in as many passes as they need, and starts
  // the replies back.
  virtual void serve(const Experts& experts) = 0;
  // Waits for the replies and adds them. The arguments are Combine's.
  virtual void combine(const ConstActivations<2>& shared, const Activations<2>& out) = 0;
};

// Device memory that peers write to directly, and a link for rounds whose buffers lie in it. The
// host never learns the counts, so the link may be captured.
class Window : public ExpertLink {
 public:
  virtual std::byte* memory() = 0;
  virtual void use(const RoundBuffers& buffers) = 0;  // At the same offsets on every rank.
  // Bounds each wait that is queued from now on. Past it, the device's next fence throws PeerLost
  // and the window is of no further use.
  virtual void set_patience(double seconds) = 0;
};

// The ops of a round, which links queue or build into their own kernels.

PackMessages pack_op(const RoundBuffers& buffers, const Dispatch& tokens);
View<const ExpertChoice, 2> addresses_in(const View<std::byte, 2>& messages,
                                         const MessageFormat& format);

struct InboxPass {
  OpenMessages open;  // Without its parts or counts.
  RunExperts experts;
  Combine sum;  // Only if the round sums.
};
InboxPass inbox_pass(const RoundBuffers& buffers, Range messages, Range choices,
                     int64_t most_tokens);
// For an inbox with equal room for each rank, whose counts only the device knows.
InboxPass whole_inbox(const RoundBuffers& buffers, int64_t most_tokens);

Combine combine_op(const RoundBuffers& buffers, const Dispatch& tokens,
                   const ConstActivations<2>& shared, const Activations<2>& out);

}  // namespace shoal
