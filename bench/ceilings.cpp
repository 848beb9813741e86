#include "bench/ceilings.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "base/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/ceilings.cpp"
#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // Compiles this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoal::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Reads `streams` equal parts side by side, and fetches `lookahead` values early unless it is 0.
uint64_t read_all(const uint64_t* values, int64_t count, int64_t streams, int64_t lookahead) {
  constexpr hn::ScalableTag<uint64_t> kTag;
  constexpr int64_t kLine = 8;
  constexpr int64_t kStep = 4 * kLine;
  const int64_t part = count / streams / kStep * kStep;
  auto sum = hn::Zero(kTag);
  for (int64_t first = 0; first < part; first += kStep) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const uint64_t* step = values + stream * part + first;
#pragma GCC unroll 16
      for (size_t i = 0; i < kStep; i += hn::Lanes(kTag)) {
        if (lookahead > 0 && i % kLine == 0) hwy::Prefetch(step + i + lookahead);
        sum += hn::Load(kTag, step + i);
      }
    }
  }
  return hn::ReduceSum(kTag, sum);
}

// Runs enough independent chains to fill the pipelines, all in registers. Returns the FLOPs done.
double multiply_add(int64_t rounds, float factor) {
  constexpr hn::ScalableTag<float> kTag;
  constexpr int kChains = 12;
  const auto a = hn::Set(kTag, factor);
  hn::Vec<decltype(kTag)> sums[kChains];
#pragma GCC unroll 12
  for (int i = 0; i < kChains; ++i) sums[i] = hn::Iota(kTag, i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, a, a);
  }
#pragma GCC unroll 12
  for (const auto& sum : sums) hwy::PreventElision(hn::ReduceSum(kTag, sum));
  return 2.0 * kChains * static_cast<double>(hn::Lanes(kTag) * rounds);
}

}  // namespace shoal::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::bench {
namespace {

HWY_EXPORT(read_all);
HWY_EXPORT(multiply_add);

constexpr int kTries = 4;

// The best rate of `work(thread)`, which returns how much it did, on all threads at once.
template <class Work>
double best_rate(int threads, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::atomic<double> done = 0;
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < threads; ++thread) {
        others.emplace_back([&, thread] { done += work(thread); });
      }
      done += work(0);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, done / elapsed.count());
  }
  return best;
}

double measure_bandwidth(int threads) {
  constexpr int64_t kHugePage = 2 * kMiB;
  // Far more than any cache.
  const int64_t thread_bytes = round_up(std::max(2 * kGiB / threads, 128 * kMiB), kHugePage);
  const int64_t count = thread_bytes / 8;
  const auto memory = hwy::AllocateAligned<std::byte>(threads * thread_bytes + kHugePage);
  void* first = memory.get();
  size_t space = threads * thread_bytes + kHugePage;
  auto* values =
      static_cast<uint64_t*>(std::align(kHugePage, threads * thread_bytes, first, space));
  madvise(values, threads * thread_bytes, MADV_HUGEPAGE);
  best_rate(threads, [&](int thread) {
    std::fill_n(values + thread * count, count, 1);
    return 0.0;
  });

  double best = 0;
  for (const int64_t streams : {1, 2, 4}) {
    for (const int64_t lookahead_bytes : {0, 1024, 4096}) {
      best =
          std::max(best, best_rate(threads, [&](int thread) {
                     // The values are ones, so their sum counts those that were read.
                     return 8 * static_cast<double>(HWY_DYNAMIC_DISPATCH(read_all)(
                                    values + thread * count, count, streams, lookahead_bytes / 8));
                   }));
    }
  }
  return best;
}

}  // namespace

Ceilings measure_ceilings(int threads) {
  return {.bytes_per_second = measure_bandwidth(threads),
          .flops = best_rate(threads, [](int /*thread*/) {
            return HWY_DYNAMIC_DISPATCH(multiply_add)(100'000'000, 0.5F);
          })};
}

}  // namespace shoal::bench
#endif
