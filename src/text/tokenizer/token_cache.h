#pragma once

#include <list>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "base/memory_budget.h"

namespace shoal {

// The tokens of texts that one tokenizer has encoded lately, a block at a time. Thread-safe.
//
// Like the prefix cache it is a tree with a root for each salt, so a block is found only after all
// that came before it. Blocks are compared byte for byte. The least recently used leaf goes first.
class TokenCache {
 public:
  // One text's way down the tree.
  class Path {
   public:
    // `salt` must outlive it. Unless it `stores`, it adds nothing to the cache.
    Path(TokenCache& cache, std::string_view salt, bool stores = true)
        : cache_(&cache), salt_(salt), stores_(stores) {}

    // Appends the tokens of the text's next block, if that is cached. If not, store() must follow.
    bool find(std::string_view block, std::vector<TokenId>& ids);
    void store(std::string_view block, std::span<const TokenId> ids);

   private:
    TokenCache* cache_;
    std::string_view salt_;  // Empty after the first block.
    bool stores_;
    int64_t parent_ = kRoot;
  };

  TokenCache(MemoryBudget& memory, int64_t capacity_bytes)
      : capacity_bytes_(capacity_bytes), memory_(memory) {}

  bool clear();  // Returns whether it held anything.
  int64_t reused_tokens() const;

 private:
  static constexpr int64_t kRoot = 0;
  static constexpr int64_t kNotCached = -1;

  struct Entry {
    int64_t number = 0;  // Never used again.
    std::vector<TokenId> ids;
  };
  // By the parent's number, the salt and the block. It is ordered, so no text can flood a bucket.
  using Tree = std::map<std::tuple<int64_t, std::string, std::string>, Entry, std::less<>>;
  using Order = std::list<Tree::iterator>;

  static int64_t bytes_of(std::string_view salt, std::string_view block, size_t tokens);
  Order::iterator behind(int64_t parent);
  bool make_room(int64_t bytes, int64_t parent);

  const int64_t capacity_bytes_;
  mutable std::mutex mutex_;
  MemoryClaim memory_;
  Tree tree_;
  Order by_use_;  // The latest first, and each block ahead of those that follow it in a text.
  std::unordered_map<int64_t, Order::iterator> places_;  // By number.
  int64_t entries_made_ = 0;
  int64_t reused_tokens_ = 0;
};

}  // namespace shoal
