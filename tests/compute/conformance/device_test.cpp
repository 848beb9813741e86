#include <gmock/gmock.h>

#include "compute/conformance/batch.h"
#include "compute/conformance/fixture.h"

namespace shoal::conformance {
namespace {

TEST_P(Contract, AllocatedBytesEqualTheSizing) {
  for (const WeightFormat format :
       {WeightFormat::kBF16, WeightFormat::kBlockFp8, WeightFormat::kInt4, WeightFormat::kMxfp4,
        WeightFormat::kNvfp4, WeightFormat::kRowFp8, WeightFormat::kTileFp8}) {
    for (const bool odd : {false, true}) {
      const MatrixShape matrix =
          odd ? MatrixShape{{3, 130}, 131, format} : MatrixShape{{128, 576}, 256, format};
      const FfnShape ffns = odd ? FfnShape{3, 37, 131, format} : FfnShape{3, 256, 128, format};
      const MlaUpShape up =
          odd ? MlaUpShape{3, 133, 27, 69, format} : MlaUpShape{2, 512, 128, 128, format};
      Workload workload = workload_of(50);
      workload.matrices = {matrix};
      workload.mla = {MlaWorkload{up, 64, 50}};
      workload.moe = {MoeWorkload{ffns, 6, 2, 50}};
      std::optional<Rig> rig = open(workload);
      if (!rig) continue;
      Device& device = rig->device();
      const Sizing& sizing = device.sizing();
      int64_t expected = sizing.scratch_bytes(workload);
      EXPECT_EQ(device.allocated_bytes(), expected);

      Random random(1);
      const auto expect_counted = [&](const auto& shape) {
        rig->random_weights(shape, random);
        EXPECT_EQ(sizing.packed_bytes(shape) % kAllocationAlignment, 0);
        EXPECT_EQ(device.allocated_bytes(), expected += sizing.packed_bytes(shape));
      };
      expect_counted(matrix);
      expect_counted(ffns);
      expect_counted(up);
      device.allocate(1);
      device.allocate_staging(4096);
      EXPECT_EQ(device.allocated_bytes(), expected + kAllocationAlignment);
    }
  }
}

TEST_P(Contract, NewMemoryIsAlignedAndZero) {
  std::optional<Rig> rig = open(workload_of(1));
  if (!rig) return;
  Device& device = rig->device();
  std::vector<uint8_t> host(100'001, 0xAB);
  {
    const Buffer used = device.allocate(std::ssize(host));
    device.upload(used.get(), host.data(), std::ssize(host));
    wait_for(device);
  }
  const Buffer memory = device.allocate(std::ssize(host));
  device.download(host.data(), memory.get(), std::ssize(host));
  wait_for(device);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % kAllocationAlignment, 0);
  EXPECT_THAT(host, testing::Each(0));
}

// Compares a run on the second page of a small cache with one past element 2^31 of a vast
// one, which the host commits only where it is touched.
class FarPages {
 public:
  static constexpr int64_t kPageSize = 16;
  static constexpr int32_t kTokens = 5;

  FarPages(Rig& rig, int64_t width) : rig_(rig), width_(width) {}

  // `run` stores kTokens tokens on the page that it is given, and attends over them.
  using Run = std::function<Results(const KvLayer&, const Batch&)>;

  void expect_like_near_pages(const Run& run) {
    const auto far_page = static_cast<int32_t>(ceil_div(int64_t{1} << 31, kPageSize * width_) + 1);
    const Results near = run_on_page(run, 1);
    const Results far = run_on_page(run, far_page);
    for (size_t i = 0; i < near.size(); ++i)
      EXPECT_EQ(far[i].values, near[i].values) << near[i].name;
  }

 private:
  Results run_on_page(const Run& run, int32_t page) {
    Device& device = rig_.device();
    const DType type = device.sizing().cache_type();
    const int64_t page_bytes = kPageSize * width_ * size_of(type);
    const Buffer memory = device.allocate((page + 1) * page_bytes);
    Batch batch({{kTokens, kTokens}}, kPageSize);
    batch.page_list[batch.sequences[0].first_page] = PageId{page};
    for (StepToken& token : batch.tokens) token.slot = batch.slot(0, token.position);
    Results results = run({memory.get(), type, Shape<3>{page + 1, kPageSize, width_}}, batch);

    // A store and a load that wrapped alike would agree, so look at the page itself too.
    std::vector<std::byte> bytes(page_bytes);
    device.download(bytes.data(), memory.get() + page * page_bytes, page_bytes);
    wait_for(device);
    Result& entries = results.emplace_back("the page");
    for (int64_t i = 0; i < kPageSize * width_; ++i)
      entries.values.push_back(load_as_float(type, bytes.data(), i));
    return results;
  }

  Rig& rig_;
  int64_t width_;
};

TEST_P(Contract, MlaReachesSlotsPastTwoBillionElements) {
  constexpr int64_t kTokens = FarPages::kTokens;
  const MlaUpShape up{1, 512, 128, 128};
  Workload workload = workload_of(kTokens);
  workload.mla = {MlaWorkload{up, 64, kTokens}};
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  FarPages(*rig, 576).expect_like_near_pages([&](const KvLayer& cache,
                                                 const Batch& batch) -> Results {
    Random random(2);
    const Sequences sequences = batch.place(*rig);
    const auto query = rig->activations<3>({kTokens, 1, 192}, random.normals(kTokens * 192));
    const auto absorbed = rig->activations<3>({kTokens, 1, 576}, random.normals(kTokens * 576));
    const auto latents = rig->activations<3>({kTokens, 1, 512});
    const auto values = rig->activations<3>({kTokens, 1, 128});
    rig->run(MlaStore{rig->list(batch.tokens), query,
                      rig->activations<2>({kTokens, 576}, random.normals(kTokens * 576)),
                      rig->list(random.normals(512)), 1e-6F,
                      rig->floats<2>({kTokens, 64}, random.normals(kTokens * 64), Strides::kDense),
                      cache});
    rig->run(MlaDecode{absorbed, cache, sequences, 0.05F, latents});
    rig->run(MlaPrefill{query, cache, sequences.pages.rows(batch.sequences[0].first_page, 1),
                        kTokens, rig->random_weights(up, random), 0.05F, values});
    return {rig->read("decode", latents), rig->read("prefill", values)};
  });
}

TEST_P(Contract, GqaReachesSlotsPastTwoBillionElements) {
  constexpr int64_t kTokens = FarPages::kTokens;
  Workload workload = workload_of(kTokens);
  workload.gqa = {GqaWorkload{2, 2, 64}};
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  FarPages(*rig, 256).expect_like_near_pages([&](const KvLayer& cache,
                                                 const Batch& batch) -> Results {
    Random random(3);
    const auto heads = [&] {
      return rig->activations<3>({kTokens, 2, 64}, random.normals(kTokens * 128));
    };
    const auto query = heads();
    const auto out = rig->activations<3>({kTokens, 2, 64});
    rig->run(GqaStore{rig->list(batch.tokens), query, heads(), heads(),
                      rig->floats<2>({kTokens, 64}, random.normals(kTokens * 64), Strides::kDense),
                      cache});
    rig->run(GqaAttention{query, cache, batch.place(*rig), 0.1F, out});
    return {rig->read("out", out)};
  });
}

}  // namespace
}  // namespace shoal::conformance
