#include "cluster/transfer/cursor.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <numeric>

namespace shoal::transfer {
namespace {

// Two layers' arrays, in pages of 8 tokens. Each value is `first` plus its offset in the whole.
struct WindowedCache {
  WindowedCache(int64_t full_pages, int64_t window_pages, float first) : values(1000) {
    std::iota(values.begin(), values.end(), first);
    KvPools kv;
    kv.tokens = {reinterpret_cast<TokenId*>(values.data()), {full_pages, 8}};
    float* next = values.data() + full_pages * 8;
    for (const CacheArray& array :
         {CacheArray{.width = 3, .tokens_per_entry = 8},
          CacheArray{.width = 3, .kind = PageKind::kWindow},
          CacheArray{.width = 5, .kind = PageKind::kWindow, .states = 2}}) {
      const int64_t pages = 2 * (array.kind == PageKind::kFull ? full_pages : window_pages);
      const std::array shape{pages, array.entries(8), array.width};
      kv.pools.push_back({array,
                          {1, 2},
                          {reinterpret_cast<std::byte*>(next), DType::kF32, shape},
                          std::vector(2, std::ssize(arrays))});
      arrays.emplace_back(next, shape);
      next += shape[0] * shape[1] * shape[2];
    }
    remote.pools = pools_of(kv);
  }

  std::vector<float> page(int64_t array, int64_t layer, int64_t index) const {
    const View<float, 3>& view = arrays[array];
    const int64_t size = view.shape[1] * view.shape[2];
    const float* start = view.data + (layer * view.shape[0] / 2 + index) * size;
    return {start, start + size};
  }

  std::vector<float> values;
  std::vector<View<float, 3>> arrays;
  RemotePools remote;
};

TEST(Cursor, WalksThePagesOfOneKindAloneWhateverTheirEntries) {
  const WindowedCache source(9, 4, 0);
  for (const PageKind kind : {PageKind::kFull, PageKind::kWindow}) {
    WindowedCache own(5, 3, 5000);
    Pull pull = plan_pull(own.remote, {&source.remote, 1}, 0, kind);
    pull.from_pages = {PageId{3}};
    pull.into_pages = {PageId{1}};
    for (Cursor cursor; !cursor.done(pull);) {
      const Get get = cursor.next(pull, own.remote.pools);
      std::memcpy(std::bit_cast<void*>(get.into), std::bit_cast<void*>(get.from), get.bytes);
    }
    for (int64_t array = 0; array < 3; ++array) {
      for (const int64_t layer : {0, 1}) {
        EXPECT_EQ(own.page(array, layer, 1) == source.page(array, layer, 3),
                  (array == 0) == (kind == PageKind::kFull));
      }
    }
    const int64_t moved = kind == PageKind::kFull ? 8 + 2 * 3 : 2 * (8 * 3 + 2 * 5);
    EXPECT_EQ(std::ranges::count_if(own.values, [](float value) { return value < 5000; }), moved);
    EXPECT_EQ(pull.bytes(), 4 * moved);
  }
}

}  // namespace
}  // namespace shoal::transfer
