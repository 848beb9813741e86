#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/scheduler/repeat_finder.h"

namespace shoal {

struct DraftOptions {
  int64_t most = 0;  // A request's drafts in one step. 0 turns speculation off.
  // Above 0, drafts come from the MTP layer, for this many rows of a step. Otherwise they continue
  // an earlier part of the request's own text.
  int64_t mtp_rows = 0;
  bool in_blocks = false;  // It works on `most` positions at once, however few are wanted.

  bool mtp() const { return mtp_rows > 0; }
};

// What a step may spend on drafts. By default, all that the options allow.
struct DraftBudget {
  // A draft's cost, in tokens that could be decoded meanwhile. So it is worth checking if its
  // chance of being kept is at least this.
  double price = 0;
  int64_t most = INT64_MAX;
};

// How often a draft has been right when those before it were, by the length of the repeat behind
// it: 0 for the MTP layer's, 2, up to 4, up to 8, up to 16, and more.
class AcceptanceStats {
 public:
  double chance(int64_t repeat_length) const { return chances_[kind_of(repeat_length)]; }
  // The outcome counts for `weight`, and the past for the rest.
  void learn(int64_t repeat_length, bool right, double weight);

 private:
  size_t kind_of(int64_t repeat_length) const;

  std::array<double, 6> chances_{0.8, 0.25, 0.45, 0.7, 0.85, 0.93};
};

// Holds one request's drafts at its next tokens, and judges how many are worth checking.
class DraftProposer {
 public:
  DraftProposer() = default;
  // `others` is the record of all requests, from which this one's starts.
  DraftProposer(const DraftOptions& options, const AcceptanceStats& others)
      : options_(options), record_(others) {}

  // Scores the old drafts, checked or not, against the grown `text`, and replaces them.
  void advance(std::span<const TokenId> text, std::vector<TokenId> from_mtp,
               AcceptanceStats& others);

  // The drafts that are worth checking after a text of this length.
  std::span<const TokenId> to_check(int64_t length, const DraftBudget& terms) const;
  // How many would be, were they at hand.
  int64_t wanted(const DraftBudget& terms) const;

 private:
  int64_t repeat_length_at(int64_t draft) const;

  DraftOptions options_;
  AcceptanceStats record_;
  RepeatFinder finder_;
  int64_t repeat_length_ = 0;
  int64_t position_ = 0;  // Of the first draft.
  std::vector<TokenId> drafts_;
};

}  // namespace shoal
