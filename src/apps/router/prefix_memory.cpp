#include "apps/router/prefix_memory.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <ranges>

#include "base/arithmetic.h"

namespace shoal::router {
namespace {

constexpr int64_t kSmallestBlockBytes = 128;
constexpr int64_t kPrefixToBlockRatio = 64;

double bytes_in(std::span<const PromptBlock> blocks) {
  int64_t bytes = 0;
  for (const PromptBlock& block : blocks) bytes += block.bytes;
  return static_cast<double>(bytes);
}

}  // namespace

std::vector<PromptBlock> blocks_of(std::string_view prompt) {
  std::vector<PromptBlock> blocks;
  uint64_t chain = 0;
  for (int64_t first = 0;; first += blocks.back().bytes) {
    const int64_t bytes = std::max(kSmallestBlockBytes, first / kPrefixToBlockRatio);
    if (first + bytes > std::min(std::ssize(prompt), kMostComparedBytes)) return blocks;
    chain = mix_bits(chain ^ boost::hash_value(prompt.substr(first, bytes)));
    blocks.push_back({chain, bytes});
  }
}

double PrefixMemory::match(std::span<const PromptBlock> prompt) const {
  if (prompt.empty()) return 0;
  const auto known = [this](const PromptBlock& block) {
    return places_.contains(block.prefix_hash);
  };
  return bytes_in({prompt.begin(), std::ranges::partition_point(prompt, known)}) / bytes_in(prompt);
}

void PrefixMemory::remember(std::span<const PromptBlock> prompt) {
  for (const PromptBlock& block : std::views::reverse(prompt)) {
    if (const auto [place, is_new] = places_.try_emplace(block.prefix_hash); is_new) {
      place->second = by_use_.insert(by_use_.begin(), block);
      bytes_ += block.bytes;
    } else {
      by_use_.splice(by_use_.begin(), by_use_, place->second);
    }
  }
  for (; bytes_ > capacity_bytes_; by_use_.pop_back()) {
    bytes_ -= by_use_.back().bytes;
    places_.erase(by_use_.back().prefix_hash);
  }
}

void PrefixMemory::clear() {
  bytes_ = 0;
  by_use_.clear();
  places_.clear();
}

}  // namespace shoal::router
