#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/split.h"

namespace shoal {

// Finds places where a text can be cut, so that its two parts give the words that the whole gives.
//
// That holds between two characters if some stage always ends a word after the first, and neither
// its pattern nor an earlier one can read the second once it has taken the first. The patterns'
// own syntax decides this. A stage that looks behind, or whose syntax is not understood here,
// allows no cut that an earlier stage has not made.
class WordEnds {
 public:
  WordEnds() = default;  // It finds none.
  // The stages come in order. `adds_space` is TokenizerModel's add_prefix_space.
  WordEnds(const std::vector<Split>& splits, bool adds_space,
           const std::optional<Split>& last_split);

  // Such a place at or after `from`, which is above 0, or npos. More text does not change one that
  // is found.
  size_t find(std::string_view text, size_t from) const;

 private:
  class PatternReader;

  // The characters before which a cut is tried, a bit each.
  using Followers = uint32_t;

  // A part of a pattern that takes one character, and which followers the pattern may read next.
  struct Atom {
    Regex pattern;
    Followers followers = 0;
  };

  struct Stage {
    Regex pattern;
    std::vector<Atom> atoms;
    bool follows_added_space = false;
  };

  bool add_stage(const Split& split, bool follows_added_space);
  bool ends_word(std::string_view character, size_t follower) const;

  std::vector<Stage> stages_;
};

}  // namespace shoal
