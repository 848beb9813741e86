#include "text/tokenizer/token_cache.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "base/arithmetic.h"

namespace shoal {
namespace {

constexpr int64_t kBlockSize = 10 * kKiB;
constexpr int64_t kRoomForFour = 9 * kBlockSize / 2;

// Each letter of `text` stands for a block, whose one token is that letter. Gives the hits.
int64_t walk(TokenCache& cache, std::string_view text, std::string_view salt = "",
             bool stores = true) {
  TokenCache::Path path(cache, salt, stores);
  std::vector<TokenId> ids;
  int64_t hits = 0;
  for (const char letter : text) {
    const std::string block(kBlockSize, letter);
    if (path.find(block, ids)) {
      ++hits;
    } else {
      path.store(block, {&ids.emplace_back(letter), 1});
    }
  }
  EXPECT_EQ(std::string(ids.begin(), ids.end()), text);
  return hits;
}

class CachedTokens : public testing::Test {
 protected:
  MemoryBudget memory{kGiB};
  TokenCache cache{memory, kRoomForFour};
};

TEST_F(CachedTokens, ABlockIsFoundOnlyAfterTheSameSaltAndBlocks) {
  walk(cache, "abc", "one");
  EXPECT_EQ(walk(cache, "abc", "one", false), 3);
  EXPECT_EQ(walk(cache, "abc", "two", false), 0);
  EXPECT_EQ(walk(cache, "abc", "", false), 0);
  EXPECT_EQ(walk(cache, "bc", "one", false), 0);
  EXPECT_EQ(walk(cache, "axc", "one", false), 1);
  EXPECT_EQ(cache.reused_tokens(), 4);
}

TEST_F(CachedTokens, APathThatDoesNotStoreLeavesNothing) {
  walk(cache, "ab", "", false);
  EXPECT_EQ(memory.claimed(), 0);
  EXPECT_EQ(walk(cache, "ab"), 0);
}

TEST_F(CachedTokens, TheLeastRecentlyUsedTextLosesItsEnd) {
  walk(cache, "ab");
  walk(cache, "cd");
  walk(cache, "ab");
  walk(cache, "e");
  EXPECT_EQ(walk(cache, "ab"), 2);
  EXPECT_EQ(walk(cache, "cd"), 1);
}

TEST_F(CachedTokens, ATextThatIsTooLongKeepsItsBeginning) {
  walk(cache, "abcdefgh");
  EXPECT_EQ(walk(cache, "abcdefgh"), 4);
  EXPECT_GT(memory.claimed(), 4 * kBlockSize);
  EXPECT_LE(memory.claimed(), kRoomForFour);
  EXPECT_TRUE(cache.clear());
  EXPECT_EQ(memory.claimed(), 0);
  EXPECT_FALSE(cache.clear());
}

TEST_F(CachedTokens, ItTakesNoMoreThanTheBudgetGives) {
  MemoryBudget small(5 * kBlockSize);
  TokenCache within(small, kRoomForFour);
  walk(within, "abcd");
  EXPECT_EQ(walk(within, "abcd"), 2);
}

TEST_F(CachedTokens, ThreadsFindStoreEvictAndClearAtOnce) {
  const auto work = [&](uint32_t seed) {
    std::mt19937 random(seed);
    for (int pass = 0; pass < 3000; ++pass) {
      std::string text(1 + random() % 6, 'a');
      for (char& letter : text) letter = random() % 4 == 0 ? 'b' : 'a';
      walk(cache, text);
      if (random() % 64 == 0) cache.clear();
      ASSERT_LE(memory.claimed(), kRoomForFour);
    }
  };
  {
    const std::jthread first(work, 1);
    const std::jthread second(work, 2);
    work(3);
  }
  EXPECT_GT(cache.reused_tokens(), 0);
}

}  // namespace
}  // namespace shoal
