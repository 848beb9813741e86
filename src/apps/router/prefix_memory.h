#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <list>
#include <span>
#include <string_view>
#include <vector>

namespace shoal::router {

struct PromptBlock {
  uint64_t prefix_hash = 0;  // Of the prompt up to this block's end.
  int64_t bytes = 0;
};

inline constexpr int64_t kMostComparedBytes = 1 << 20;

// The whole blocks of the prompt's first MiB. Each is a 64th of what precedes it, and at least 128
// bytes, so a long prompt has a few hundred and a match falls short by under 2%.
std::vector<PromptBlock> blocks_of(std::string_view prompt);

// The prompts that one worker has been sent lately: a guess at what its KV cache holds.
class PrefixMemory {
 public:
  explicit PrefixMemory(int64_t bytes) : capacity_bytes_(bytes) {}

  // The share of a prompt that is remembered, from 0 to 1.
  double match(std::span<const PromptBlock> prompt) const;
  void remember(std::span<const PromptBlock> prompt);
  void clear();

 private:
  int64_t capacity_bytes_;
  int64_t bytes_ = 0;
  // The latest first, and each block ahead of those that follow it, so that it outlives them.
  std::list<PromptBlock> by_use_;
  boost::unordered_flat_map<uint64_t, std::list<PromptBlock>::iterator> places_;
};

}  // namespace shoal::router
