#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <list>
#include <span>
#include <string_view>
#include <vector>

namespace shoal::router {

inline constexpr int64_t kPrefixBlockBytes = 128;

// A hash of each prefix that is a whole number of blocks, up to the prompt's first MiB.
std::vector<uint64_t> prefix_hashes(std::string_view prompt);

// The prompts that one worker has been sent lately: a guess at what its KV cache holds.
class PrefixMemory {
 public:
  explicit PrefixMemory(int64_t bytes) : capacity_(bytes / kPrefixBlockBytes) {}

  // How many of a prompt's prefixes are remembered.
  int64_t match(std::span<const uint64_t> prefixes) const;
  void remember(std::span<const uint64_t> prefixes);
  void clear();

 private:
  int64_t capacity_;
  // The latest first, and each prefix ahead of its extensions, so that it outlives them.
  std::list<uint64_t> by_use_;
  boost::unordered_flat_map<uint64_t, std::list<uint64_t>::iterator> places_;
};

}  // namespace shoal::router
