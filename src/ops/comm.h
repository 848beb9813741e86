#pragma once

#include "ops/view.h"

namespace shoal {

// The parts of a layer whose output is a partial sum when they are split over ranks.
enum class SplitPart { kAttention, kDenseFfn };

// Tokens on their way through experts.
struct ExpertWork {
  ConstActivations<2> in;        // [tokens, hidden]
  View<const int32_t, 2> slots;  // [tokens, top_k]
  Activations<3> out;            // [tokens, top_k, hidden]: one unweighted row a choice
};

// One half-batch's channel to the other ranks. Like ops, calls are queued and may be captured.
// Every rank makes the same calls in the same order, even with no tokens. Work between a start
// and its wait overlaps the exchange.
class Comm {
 public:
  virtual ~Comm() = default;

  virtual void sum(SplitPart part, Activations<2> values) = 0;

  // Sends this rank's tokens to their experts, and gives those that came for its own.
  virtual void start_dispatch(const ExpertWork& home) = 0;
  virtual ExpertWork wait_dispatch() = 0;
  // Sends the finished rows back. After the wait, `home.out` is filled.
  virtual void start_return() = 0;
  virtual void wait_return() = 0;
};

// With one rank every sum is whole and every expert is at home.
class SingleRank final : public Comm {
 public:
  void sum(SplitPart /*part*/, Activations<2> /*values*/) override {}
  void start_dispatch(const ExpertWork& home) override { home_ = home; }
  ExpertWork wait_dispatch() override { return home_; }
  void start_return() override {}
  void wait_return() override {}

 private:
  ExpertWork home_;
};

}  // namespace shoal
