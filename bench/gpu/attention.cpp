#include <fmt/format.h>

#include "base/arithmetic.h"
#include "bench/gpu/arrays.h"
#include "bench/gpu/batch.h"
#include "bench/gpu/sections.h"
#include "compute/cuda/cuda_module.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::bench {
namespace {

constexpr int64_t kLatent = 512;
constexpr int64_t kRope = 64;
constexpr int64_t kHeadWidth = 128;
constexpr Fp8Entry kMlaEntry = Fp8Entry::mla(kLatent, kRope);
constexpr float kSoftmaxScale = 0.135F;

using Pair = std::array<int64_t, 2>;

Workload mla_workload(const Batch& batch, int64_t heads) {
  return {
      .max_tokens = batch.rows(),
      .max_length = batch.longest(),
      .mla = {MlaWorkload{
          {heads, kLatent, kHeadWidth, kHeadWidth, WeightFormat::kBlockFp8}, kRope, batch.rows()}}};
}

// With `selected`, the cache is FP8.
Line time_absorbed(const Stopwatch& watch, Device& device, std::string_view kind,
                   const Batch& batch, int64_t heads, View<const int32_t, 2> selected = {}) {
  Arrays arrays(device);
  const bool sparse = selected.data != nullptr;
  const int64_t keys = batch.keys(sparse ? selected.shape[1] : batch.longest());
  const int64_t bytes = keys * (sparse ? kMlaEntry.bytes() : 2 * (kLatent + kRope));
  std::vector<KvLayer> caches(watch.cold_copies(bytes));
  for (KvLayer& cache : caches)
    cache = arrays.cache(kMlaEntry, batch.pages(), batch.page_size, sparse);
  MlaDecode op{.query = arrays.random<3>(DType::kBF16, {batch.rows(), heads, kLatent + kRope}),
               .sequences = batch.place(arrays),
               .softmax_scale = kSoftmaxScale,
               .out = arrays.zeros<3>(DType::kBF16, {batch.rows(), heads, kLatent}),
               .selected = selected};
  const auto seconds = watch.time(device, std::ssize(caches), [&](int64_t copy) {
    op.cache = caches[copy];
    device.ops().run(op);
  });
  arrays.require_result(op.out);
  return {fmt::format("{} decode, {} heads, {}", kind, heads, batch.name),
          {bytes + 2 * (op.query.elements() + op.out.elements()),
           2 * keys * heads * (2 * kLatent + kRope)},
          seconds};
}

// The time includes expanding the keys and values. The FLOPS are those of causal attention alone.
Line time_expanded(const Stopwatch& watch, int64_t heads, int64_t tokens, bool fa3) {
  const Batch batch{.lengths = {tokens}, .tokens = tokens};
  const Workload workload = mla_workload(batch, heads);
  const auto device = open_cuda_device(watch.options().module, 0, {.fa3 = fa3});
  device->reserve(workload);
  Arrays arrays(*device);
  const MlaPrefill op{arrays.random<3>(DType::kBF16, {tokens, heads, kHeadWidth + kRope}),
                      arrays.cache(kMlaEntry, batch.pages(), batch.page_size, false),
                      batch.place(arrays).pages,
                      tokens,
                      arrays.weights(workload.mla[0].up),
                      kSoftmaxScale,
                      arrays.zeros<3>(DType::kBF16, {tokens, heads, kHeadWidth})};
  const auto seconds = watch.time(*device, 1, [&](int64_t /*copy*/) { device->ops().run(op); });
  arrays.require_result(op.out);
  return {fmt::format("MLA prefill, {} heads, {} tokens", heads, tokens),
          {2 * (op.query.elements() + op.cache.elements() + op.out.elements()),
           tokens * tokens * heads * (2 * kHeadWidth + kRope)},
          seconds};
}

}  // namespace

// The FLOPS are those of the keys that each token sees.
Line time_gqa(const Stopwatch& watch, const Batch& batch, const GqaWorkload& call, bool fp8,
              bool fa3) {
  const auto device = open_cuda_device(watch.options().module, 0, {.fa3 = fa3});
  device->reserve(
      {.max_tokens = batch.rows(), .max_length = batch.longest(), .gqa = {call}, .fp8_cache = fp8});
  Arrays arrays(*device);
  const Fp8Entry entry = Fp8Entry::gqa(call.kv_heads, call.head_dim);
  const int64_t keys = batch.keys(batch.longest());
  const int64_t bytes = keys * (fp8 ? entry.bytes() : 2 * entry.values());
  const int64_t copies = watch.cold_copies(bytes);
  const KvLayer caches = arrays.cache(entry, copies * batch.pages(), batch.page_size, fp8);
  const std::array shape{batch.rows(), call.heads, call.head_dim};
  GqaAttention op{.query = arrays.random<3>(DType::kBF16, shape),
                  .sequences = batch.place(arrays),
                  .softmax_scale = 0.0625F,
                  .out = arrays.zeros<3>(DType::kBF16, shape)};
  const auto seconds = watch.time(*device, copies, [&](int64_t copy) {
    op.cache = caches.rows(copy * batch.pages(), batch.pages());
    device->ops().run(op);
  });
  arrays.require_result(op.out);
  const int64_t attended = keys * batch.tokens - batch.rows() * (batch.tokens - 1) / 2;
  return {fmt::format("{} heads of {}, {}, {}", call.heads, call.head_dim, fp8 ? "FP8" : "BF16",
                      batch.name),
          {bytes + 4 * op.out.elements(), 4 * attended * call.heads * call.head_dim},
          seconds};
}

// Qwen3-235B's heads, on one of four ranks and on one.
void time_grouped_query(const Stopwatch& watch, Comparison& peers) {
  const GpuOptions& options = watch.options();
  for (const GqaWorkload& call : options.cases<GqaWorkload>({{16, 1, 128}, {64, 4, 128}})) {
    for (const Batch& batch :
         batches(options,
                 {equal_lengths(1, 4096), equal_lengths(128, 4096), one_long(65536, 63, 4096),
                  spread_lengths(128, 256, 32768), chunk_of(4096, 4096), chunk_of(8192, 32768)})) {
      const Line ours = time_gqa(watch, batch, call, false);
      watch.print(ours);
      if (batch.tokens == 1) continue;
      peers.print(ours, "FA3", {.seconds = time_gqa(watch, batch, call, false, true).seconds});
    }
  }
}

void time_mla_decode(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  for (const int64_t heads : options.cases<int64_t>({16, 64, 128})) {
    for (const Batch& batch :
         batches(options, {equal_lengths(1, 4096), equal_lengths(8, 32768), equal_lengths(67, 4096),
                           equal_lengths(128, 4096), one_long(65536, 63, 4096),
                           spread_lengths(128, 256, 32768)})) {
      for (const std::string_view kind : {"MLA", "deterministic"}) {
        Workload workload = mla_workload(batch, heads);
        workload.deterministic = kind == "deterministic";
        const auto device = options.open_device();
        device->reserve(workload);
        watch.print(time_absorbed(watch, *device, kind, batch, heads));
      }
    }
  }
}

void time_mla_prefill(const Stopwatch& watch, Comparison& peers) {
  const GpuOptions& options = watch.options();
  for (const auto [heads, length] :
       options.cases<Pair>({{16, 4096}, {16, 16384}, {128, 4096}, {128, 16384}})) {
    const int64_t tokens = options.size(length, 16);
    const Line ours = time_expanded(watch, heads, tokens, false);
    watch.print(ours);
    peers.print(ours, "FA3", {.seconds = time_expanded(watch, heads, tokens, true).seconds});
    peers.time_peers(ours, PrefillCase{heads, tokens, kSoftmaxScale});
  }
}

// The indexer, and then attention over the keys that it chose.
void time_sparse_attention(const Stopwatch& watch, Comparison& peers) {
  const GpuOptions& options = watch.options();
  constexpr int64_t kHeads = 128;
  const IndexWorkload index{64, 128, options.size(2048, 64), kRope};
  for (const Batch& batch :
       batches(options, {equal_lengths(1, 4096), equal_lengths(1, 32768), equal_lengths(1, 131072),
                         equal_lengths(32, 4096), one_long(131072, 31, 4096),
                         spread_lengths(64, 4096, 65536)})) {
    const int64_t sequences = batch.rows();
    Workload workload = mla_workload(batch, kHeads);
    workload.index.emplace_back(index).max_tokens = batch.rows();
    workload.mla[0].top_k = index.top_k;
    workload.fp8_cache = true;
    const auto device = options.open_device();
    device->reserve(workload);
    Arrays arrays(*device);
    const int64_t entries = batch.pages() * batch.page_size;
    const int64_t bytes = entries * (index.width + 4);
    std::vector<IndexCache> caches(watch.cold_copies(bytes));
    for (IndexCache& cache : caches) {
      cache = {arrays.random<3>(DType::kFp8, {batch.pages(), batch.page_size, index.width}),
               {arrays.list(std::vector(entries, 1.0F)).data, {batch.pages(), batch.page_size}}};
    }
    IndexSelect op{
        .query_codes = arrays.random<3>(DType::kFp8, {sequences, index.heads, index.width}),
        .head_weights = arrays.random<2>(DType::kF32, {sequences, index.heads}).as<float>(),
        .sequences = batch.place(arrays),
        .selected = arrays.zeros<2>(DType::kF32, {sequences, index.top_k}).as<int32_t>()};
    const auto seconds = watch.time(*device, std::ssize(caches), [&](int64_t copy) {
      op.cache = caches[copy];
      device->ops().run(op);
    });
    const Line ours{fmt::format("indexer, {}", batch.name),
                    {bytes, 2 * entries * index.heads * index.width},
                    seconds};
    watch.print(ours);
    peers.time_peers(ours, IndexCase{batch.lengths, index.heads, index.width, batch.page_size});
    watch.print(time_absorbed(watch, *device, "sparse FP8", batch, kHeads, op.selected));
  }
}

}  // namespace shoal::bench
