#pragma once

#include "model/parallel/comm.h"
#include "model/plan/plan.h"

namespace shoal {

inline constexpr double kDefaultPatienceSeconds = 360;

// Owns a rank's exchange buffers and links. Making it connects to every peer, and tries the
// low-latency exchange if the plan has one.
class Peers {
 public:
  // `fabric` is null for a stage of one rank. The arguments must outlive this. A kernel waits for
  // other ranks' rows for `patience_seconds` at most.
  Peers(const MemoryPlan& plan, Device& device, Fabric* fabric,
        double patience_seconds = kDefaultPatienceSeconds, Neighbours neighbours = {});
  ~Peers();

  // The channel for a step, or for one half of it, in which attention group g has group_tokens[g]
  // token rows.
  Comm comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half = {},
            bool shares_rows = false) const;
  // Whether a decode step with this many rows in each group may be in a graph.
  bool can_be_captured(int64_t rows) const;

  bool has_windows() const { return lanes_[0].window != nullptr; }
  // Why the low-latency exchange does without them, if it wanted them. Rounds of up to
  // padded_tokens() a rank then send whole buffers, and larger ones trade their counts first.
  const std::optional<Error>& why_no_windows() const { return why_no_windows_; }
  int64_t padded_tokens() const { return padded_tokens_; }

  Fabric* fabric() const { return fabric_; }
  const ExchangeBuffers& buffers() const { return buffers_; }

 private:
  struct Lane {
    std::unique_ptr<Window> window;
    std::unique_ptr<ExpertLink> padded;
    std::unique_ptr<ExpertLink> low_latency;  // Where neither of those serves.
    std::unique_ptr<ExpertLink> normal;
  };

  void open_windows(int64_t bytes, double patience_seconds);
  bool pads(int64_t rows) const;

  const MemoryPlan& plan_;
  Device& device_;
  Fabric* fabric_;
  Neighbours neighbours_;
  Buffer memory_;
  std::optional<Error> why_no_windows_;
  int64_t padded_tokens_ = 0;
  int64_t normal_tokens_ = 0;
  ExchangeBuffers buffers_;
  std::vector<Lane> lanes_;
  std::unique_ptr<Fabric> threaded_;
};

}  // namespace shoal
