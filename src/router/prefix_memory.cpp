#include "router/prefix_memory.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"

namespace shoal::router {

std::vector<uint64_t> prefix_hashes(std::string_view prompt) {
  std::vector<uint64_t> hashes(std::min(std::ssize(prompt), kMiB) / kPrefixBlockBytes);
  uint64_t chain = 0;
  for (uint64_t& hash : hashes) {
    chain = mix_bits(chain ^ std::hash<std::string_view>()(prompt.substr(0, kPrefixBlockBytes)));
    hash = chain;
    prompt.remove_prefix(kPrefixBlockBytes);
  }
  return hashes;
}

int64_t PrefixMemory::match(std::span<const uint64_t> prefixes) const {
  const auto known = [this](uint64_t prefix) { return places_.contains(prefix); };
  return std::ranges::partition_point(prefixes, known) - prefixes.begin();
}

void PrefixMemory::remember(std::span<const uint64_t> prefixes) {
  for (const uint64_t prefix : std::views::reverse(prefixes)) {
    if (const auto [place, is_new] = places_.try_emplace(prefix); is_new) {
      place->second = by_use_.insert(by_use_.begin(), prefix);
    } else {
      by_use_.splice(by_use_.begin(), by_use_, place->second);
    }
  }
  for (; std::ssize(by_use_) > capacity_; by_use_.pop_back()) places_.erase(by_use_.back());
}

void PrefixMemory::clear() {
  by_use_.clear();
  places_.clear();
}

}  // namespace shoal::router
