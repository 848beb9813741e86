// Stand-ins for DeepGEMM's kernels. They fault on what its source forbids or would hang on, and
// compute plainly from the same parameters, with the same addressing, as its kernels.

#include "compute/cuda/emulator/deep_gemm.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "compute/cuda/deep_gemm/kernels.h"
#include "compute/cuda/emulator/machine.h"

namespace shoal::cuda::deep {
namespace {

#define DEEP_RULE(rule) ((rule) ? void() : throw failure("DeepGEMM needs " #rule))

using Sizes = std::array<int64_t, 3>;

// A tensor map. What lies outside it is read as zero, and is not written.
struct Mapped {
  std::byte* data;
  CUtensorMapDataType type;
  int32_t swizzle_bytes;
  int64_t rank;
  Sizes sizes;
  Sizes strides;  // In bytes.
  Sizes box;

  bool is(CUtensorMapDataType element, int swizzle, std::initializer_list<int64_t> shape) const {
    const int64_t bytes =
        std::inner_product(sizes.begin(), sizes.end(), strides.begin(), strides[0], std::plus(),
                           [](int64_t size, int64_t step) { return (size - 1) * step; });
    return type == element && swizzle_bytes == swizzle &&
           std::ranges::equal(std::span(box).first(rank), shape) &&
           Gpu::instance().kind_of(data, bytes) == Gpu::Kind::kDevice;
  }

  template <class T>
  T* find(int64_t x, int64_t y, int64_t z = 0) const {
    if (x >= sizes[0] || y >= sizes[1] || z >= sizes[2]) return nullptr;
    return reinterpret_cast<T*>(data + x * strides[0] + y * strides[1] + z * strides[2]);
  }

  float factor(int64_t x, int64_t y) const {
    const float* found = find<float>(x, y);
    return found != nullptr ? *found : 0;
  }

  std::vector<float> codes(int64_t count, int64_t y, int64_t z = 0) const {
    std::vector<float> values(count);
    if (const Fp8* row = find<Fp8>(0, y, z)) {
      for (int64_t x = 0; x < std::min(count, sizes[0]); ++x) values[x] = to_float(row[x]);
    }
    return values;
  }
};
static_assert(sizeof(Mapped) <= sizeof(CUtensorMap));

constexpr CUtensorMapDataType kCodes = CU_TENSOR_MAP_DATA_TYPE_UINT8;
constexpr CUtensorMapDataType kFloats = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
constexpr CUtensorMapDataType kHalves = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;

// Gives a kernel's parameters in turn.
struct Parameters {
  void** places;

  template <class T>
  T next() {
    T value;
    std::memcpy(static_cast<void*>(&value), static_cast<const void*>(*places++), sizeof(T));
    return value;
  }
};

struct Blocks {
  int64_t count;
  int64_t threads;
  int64_t shared_bytes;
  int cluster;
};

float dot_of_run(const float* left, const float* right) {
  std::array<float, 8> sums{};
  for (int i = 0; i < 128; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += left[i + j] * right[i + j];
  }
  return std::reduce(sums.begin(), sums.end());
}

float planted_sign() { return machine().has("wrong-deep-gemm") ? -1 : 1; }

// sm90_fp8_gemm_1d2d_impl
struct GemmStandIn {
  Parameters given;
  const float* weight_scales = given.next<const float*>();
  const int32_t* ends = given.next<const int32_t*>();
  int64_t m = given.next<uint32_t>();
  int64_t n = given.next<uint32_t>();
  int64_t k = given.next<uint32_t>();
  Mapped in = given.next<Mapped>();
  Mapped weights = given.next<Mapped>();
  Mapped out = given.next<Mapped>();
  Mapped in_scales = given.next<Mapped>();

  void check(const GemmBuild& build, const Blocks& blocks) const {
    const int64_t tile_m = build.tile.m;
    const int64_t tile_n = build.tile.n;
    const int64_t stages = build.pipeline().stages;
    DEEP_RULE(blocks.count == build.sms && blocks.count == machine().multiprocessors);
    DEEP_RULE(blocks.threads == 128 + (tile_m <= 64 ? 128 : 256));
    DEEP_RULE(blocks.cluster == (build.tile.multicast == Multicast::kNone ? 1 : 2));
    DEEP_RULE(128 % tile_n == 0 && stages >= 2 && n % 8 == 0 && m > 0 && k > 0);
    const int64_t stage = (tile_m + tile_n) * 128 + round_up(4 * tile_m, 128) + 16;
    DEEP_RULE(blocks.shared_bytes >= round_up(2 * tile_m * tile_n, 1024) + stages * stage +
                                         round_up(4 * ceil_div(k, 128), 8));
    DEEP_RULE(in.is(kCodes, 128, {128, tile_m}) && weights.is(kCodes, 128, {128, tile_n}));
    DEEP_RULE(in_scales.is(kFloats, 0, {tile_m, 1}));
    DEEP_RULE(out.is(kHalves, build.tile.out_swizzle(), {build.tile.out_swizzle() / 2, tile_m}));
    // For groups, its scheduler never looks whether a block's peer has a tile.
    DEEP_RULE(build.form == Form::kFp8 || ceil_div(n, tile_n) % blocks.cluster == 0);
  }

  // Whole tiles are read and written.
  void multiply(const Tile& tile, int64_t group, int64_t first_row, int64_t end_row) const {
    const int64_t runs = ceil_div(k, 128);
    const float sign = planted_sign();
    const float* scales = weight_scales + group * ceil_div(n, 128) * runs;
    std::vector<std::vector<float>> columns(first_row < end_row ? round_up(n, tile.n) : 0);
    for (int64_t j = 0; j < std::ssize(columns); ++j) {
      columns[j] = weights.codes(128 * runs, group * n + j);
    }
    for (int64_t i = first_row; i < round_up(end_row, tile.m); ++i) {
      const std::vector<float> row = in.codes(128 * runs, i);
      for (int64_t j = 0; j < std::ssize(columns); ++j) {
        BF16* result = out.find<BF16>(j, i);
        if (result == nullptr) continue;
        float sum = 0;
        for (int64_t run = 0; run < runs; ++run) {
          sum += in_scales.factor(i, run) * scales[j / 128 * runs + run] *
                 dot_of_run(&row[128 * run], &columns[j][128 * run]);
        }
        *result = to_bf16(sign * sum);
      }
    }
  }

  void run(const GemmBuild& build, const Blocks& blocks) const {
    check(build, blocks);
    if (!machine().computes) return;
    if (build.form == Form::kFp8) return multiply(build.tile, 0, 0, m);
    DEEP_RULE(build.form == Form::kPrefixSums);
    for (int64_t group = 0, first = 0; group < build.groups; ++group) {
      DEEP_RULE(ends[group] >= first && ends[group] <= m);  // It subtracts without a sign.
      multiply(build.tile, group, first, ends[group]);
      first = round_up(ends[group], build.tile.m);
    }
  }
};

// sm90_paged_mqa_logits_metadata
struct ScheduleStandIn {
  Parameters given;
  int64_t queries = given.next<uint32_t>();
  int64_t tokens_each = given.next<uint32_t>();
  bool lengths_by_token = given.next<bool>();
  const int32_t* lengths = given.next<const int32_t*>();
  const void* indices = given.next<const void*>();
  int32_t* schedule = given.next<int32_t*>();

  void run(int64_t sms, const Blocks& blocks) const {
    DEEP_RULE(blocks.count == 1 && blocks.threads == 32 && blocks.cluster == 1);
    DEEP_RULE(blocks.shared_bytes >= int64_t{4} * kMostQueries && sms == machine().multiprocessors);
    DEEP_RULE(queries > 0 && queries <= kMostQueries && tokens_each == 1);
    if (!machine().computes) return;
    std::vector<std::array<int32_t, 2>> spans;
    for (int32_t query = 0; query < queries; ++query) {
      DEEP_RULE(lengths[query] > 0);  // With no span at all, it reads past the lengths.
      for (int32_t i = 0; i < ceil_div(lengths[query], kKeySpan); ++i) spans.push_back({query, i});
    }
    const int64_t each = std::ssize(spans) / sms;
    const int64_t pivot = sms - std::ssize(spans) % sms;
    spans.push_back({static_cast<int32_t>(queries), 0});
    for (int64_t sm = 0; sm <= sms; ++sm) {
      std::ranges::copy(spans[sm * each + std::max<int64_t>(sm - pivot, 0)], schedule + 2 * sm);
    }
  }
};

// sm90_fp8_paged_mqa_logits
struct ScoresStandIn {
  Parameters given;
  int64_t queries = given.next<uint32_t>();
  int64_t score_stride = given.next<uint32_t>();
  int64_t table_stride = given.next<uint32_t>();
  const int32_t* lengths = given.next<const int32_t*>();
  float* scores = given.next<float*>();
  const int32_t* table = given.next<const int32_t*>();
  const void* indices = given.next<const void*>();
  const int32_t* schedule = given.next<const int32_t*>();
  Mapped query_codes = given.next<Mapped>();
  Mapped keys = given.next<Mapped>();
  Mapped key_scales = given.next<Mapped>();
  Mapped head_weights = given.next<Mapped>();

  // The whole span is written. Pages past the length are page 0.
  void score_span(int64_t heads, int64_t query, int64_t span) const {
    DEEP_RULE(query < queries && (span + 1) * kKeySpan <= score_stride);
    std::vector<std::vector<float>> rows(heads);
    for (int64_t h = 0; h < heads; ++h) rows[h] = query_codes.codes(128, query * heads + h);
    for (int64_t i = span * kKeySpan; i < (span + 1) * kKeySpan; ++i) {
      const bool listed = i / 64 < ceil_div(lengths[query], 64);
      const int64_t page = listed ? table[query * table_stride + i / 64] : 0;
      DEEP_RULE(page >= 0);
      const std::vector<float> key = keys.codes(128, i % 64, page);
      float sum = 0;
      for (int64_t h = 0; h < heads; ++h) {
        sum +=
            std::fmax(dot_of_run(rows[h].data(), key.data()), 0.0F) * head_weights.factor(h, query);
      }
      scores[query * score_stride + i] = planted_sign() * sum * key_scales.factor(i % 64, page);
    }
  }

  void run(int64_t heads, const Blocks& blocks) const {
    const int64_t query_ring = kKeyStages * (heads * 128 + round_up(4 * heads, 1024)) + 1024;
    const int64_t key_ring = int64_t{kKeyStages} * (64 * 128 + 1024) + 1024;
    DEEP_RULE(blocks.count == machine().multiprocessors && blocks.cluster == 1);
    DEEP_RULE(blocks.threads == 128 + 2 * kKeySpan);
    DEEP_RULE(blocks.shared_bytes >= query_ring + kKeySpan / 64 * key_ring);
    DEEP_RULE(query_codes.is(kCodes, 128, {128, heads}) && keys.is(kCodes, 128, {128, 64, 1}));
    DEEP_RULE(key_scales.is(kFloats, 0, {64, 1}) && head_weights.is(kFloats, 0, {heads, 1}));
    DEEP_RULE(reinterpret_cast<intptr_t>(schedule) % 8 == 0);
    for (int64_t block = 0; machine().computes && block < blocks.count; ++block) {
      const int32_t* own = schedule + 2 * block;
      for (int64_t query = own[0], span = own[1]; query != own[2] || span != own[3];) {
        score_span(heads, query, span);
        if (++span * kKeySpan < lengths[query]) continue;
        span = 0;
        ++query;
      }
    }
  }
};

// An entry is the address of what its kernel was built for.
template <class StandIn, class Builds>
Work work_of(const Builds& builds, const void* entry, const Blocks& blocks, void** parameters) {
  for (const auto& build : builds) {
    if (&build != entry) continue;
    return [call = StandIn{{parameters}}, build, blocks] {
      if (machine().has("faulting-deep-gemm")) throw failure("an illegal memory access");
      call.run(build, blocks);
    };
  }
  return {};
}

}  // namespace

Entries entries() {
  Entries all{};
  const auto address = [](const auto& build) -> const void* { return &build; };
  std::ranges::transform(kGemmBuilds, all.gemms.begin(), address);
  std::ranges::transform(kSmCounts, all.schedules.begin(), address);
  std::ranges::transform(kHeadCounts, all.scores.begin(), address);
  return all;
}

CUresult encode_for_stand_ins(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                              void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                              const cuuint32_t* box, CUtensorMapSwizzle swizzle) {
  const int64_t element = type == kFloats ? 4 : type == kHalves ? 2 : 1;
  const int32_t swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
  Mapped mapped{static_cast<std::byte*>(data), type, swizzle_bytes, rank, {1, 1, 1}, {element}};
  bool allowed = reinterpret_cast<intptr_t>(map) % 64 == 0 &&
                 reinterpret_cast<intptr_t>(data) % 16 == 0 && box[0] * element % 16 == 0 &&
                 (swizzle_bytes == 0 || box[0] * element <= swizzle_bytes);
  for (size_t axis = 0; axis < rank; ++axis) {
    mapped.sizes[axis] = static_cast<int64_t>(sizes[axis]);
    mapped.box[axis] = box[axis];
    allowed &=
        sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32 && box[axis] >= 1 && box[axis] <= 256;
    if (axis == 0) continue;
    const int64_t stride = mapped.strides[axis] = static_cast<int64_t>(strides[axis - 1]);
    allowed &= stride % 16 == 0 && stride < int64_t{1} << 40 &&
               stride >= mapped.sizes[axis - 1] * mapped.strides[axis - 1];
  }
  std::memcpy(map, &mapped, sizeof(mapped));
  return allowed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Work stand_in_for(const void* entry, const cudaLaunchConfig_t& config, int cluster,
                  void** parameters) {
  const Blocks blocks{int64_t{config.gridDim.x} * config.gridDim.y * config.gridDim.z,
                      config.blockDim.x, static_cast<int64_t>(config.dynamicSmemBytes), cluster};
  if (Work work = work_of<GemmStandIn>(kGemmBuilds, entry, blocks, parameters)) return work;
  if (Work work = work_of<ScheduleStandIn>(kSmCounts, entry, blocks, parameters)) return work;
  return work_of<ScoresStandIn>(kHeadCounts, entry, blocks, parameters);
}

}  // namespace shoal::cuda::deep
