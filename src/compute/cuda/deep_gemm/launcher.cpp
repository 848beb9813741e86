#include "compute/cuda/deep_gemm/launcher.h"

#include <limits>

#include "base/error.h"

namespace shoal::cuda::deep {
namespace {

struct MapAxis {
  int64_t size;
  int64_t box;
  int64_t stride = 0;  // In elements, unless the array is dense up to here.
};

// The kernels count in 32 bits, and TMA's coordinates have a sign.
uint32_t narrowed(int64_t count) {
  if (count <= std::numeric_limits<int32_t>::max()) return static_cast<uint32_t>(count);
  throw failure(fmt::format("a count of {} is past DeepGEMM's 32 bits", count));
}

// With the innermost axis first. A swizzle is as wide as the box, in bytes.
CUtensorMap tensor_map(const Launcher& launcher, const void* array, DType type,
                       std::initializer_list<MapAxis> axes, bool swizzled) {
  cuuint64_t sizes[3];
  cuuint64_t strides[3];
  cuuint32_t box[3];
  const cuuint32_t every_element[3] = {1, 1, 1};
  cuuint32_t rank = 0;
  int64_t stride = 1;
  for (const MapAxis& axis : axes) {
    if (axis.stride > 0) stride = axis.stride;
    sizes[rank] = narrowed(axis.size);
    box[rank] = static_cast<cuuint32_t>(axis.box);
    strides[rank++] = stride * size_of(type);
    stride *= axis.size;
  }
  const int64_t box_bytes = box[0] * size_of(type);
  const CUtensorMapSwizzle swizzle = !swizzled          ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapDataType element = type == DType::kF32    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                      : type == DType::kBF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map{};
  const CUresult status =
      launcher.encode(&map, element, rank, const_cast<void*>(array), sizes, strides + 1, box,
                      every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw failure(fmt::format("CUDA error {} for a tensor map of {} x {} in boxes of {} x {}",
                            static_cast<int>(status), sizes[1], sizes[0], box[1], box[0]),
                "report this message");
}

// Nothing checks that the arguments have the sizes of the kernel's parameters.
template <class... Arguments>
void start(const Launcher& launcher, KernelLaunch launch, const Arguments&... arguments) {
  void* places[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch.parameters = places;
  launcher.launch(launch);
}

}  // namespace

void Launcher::multiply(const GemmKernel& kernel, const GemmCall& call) const {
  const GemmBuild& build = kernel.build;
  const Tile& tile = build.tile;
  const bool fp8 = build.form != Form::kBf16;
  const DType type = fp8 ? DType::kFp8 : DType::kBF16;
  const MapAxis depth{call.k, kRowBytes / size_of(type)};
  const CUtensorMap in =
      tensor_map(*this, call.in, type, {depth, {call.rows, tile.m, call.in_stride}}, true);
  const CUtensorMap weights =
      tensor_map(*this, call.weights, type, {depth, {call.groups * call.n, tile.n}}, true);
  const CUtensorMap out =
      tensor_map(*this, call.out, DType::kBF16,
                 {{call.n, tile.out_swizzle() / 2}, {call.rows, tile.m, call.out_stride}}, true);
  const int64_t slabs = build.form == Form::kMasked ? call.groups : 1;
  const uint32_t m = narrowed(call.rows / slabs);
  const uint32_t n = narrowed(call.n);
  const uint32_t k = narrowed(call.k);
  narrowed(ceil_div(call.rows, tile.m) * ceil_div(call.n, tile.n) + build.sms);  // A tile's number.
  const KernelLaunch grid{kernel.entry, build.sms, kLoadThreads + tile.math_threads(),
                          build.pipeline().shared_bytes, tile.cluster()};
  if (!fp8) return start(*this, grid, call.layout, m, n, k, in, weights, out);
  const int64_t blocks = call.k / kFp8Block;
  narrowed(call.groups * ceil_div(call.n, kFp8Block) * blocks);  // A weight scale's offset.
  const CUtensorMap in_scales = tensor_map(*this, call.in_scales, DType::kF32,
                                           {{scale_stride(m), tile.m}, {slabs * blocks, 1}}, false);
  start(*this, grid, call.weight_scales, call.layout, m, n, k, in, weights, out, in_scales);
}

void Launcher::schedule(const IndexKernels& kernels, const IndexCall& call) const {
  narrowed(call.queries * (call.score_stride / kKeySpan));  // A span's number.
  const uint32_t tokens_each = 1;
  const bool lengths_by_token = true;
  const void* unused = nullptr;
  start(*this, {kernels.schedule, 1, 32, 4 * kMostQueries}, narrowed(call.queries), tokens_each,
        lengths_by_token, call.lengths, unused, call.schedule);
}

void Launcher::score(const IndexKernels& kernels, const IndexCall& call) const {
  // The queries have a ring, and so has each group's keys. A stage is rows and their factors, which
  // take a whole KiB, as do a ring's barriers.
  const auto ring_bytes = [](int rows) { return kKeyStages * (rows * kKeyWidth + 1024) + 1024; };
  constexpr MapAxis kWidth{kKeyWidth, kKeyWidth};
  constexpr MapAxis kPage{kPageKeys, kPageKeys};
  const int heads = kernels.heads;
  const MapAxis pages{call.pages, 1};
  const CUtensorMap queries = tensor_map(*this, call.query_codes, DType::kFp8,
                                         {kWidth, {call.queries * heads, heads}}, true);
  const CUtensorMap keys = tensor_map(*this, call.keys, DType::kFp8, {kWidth, kPage, pages}, true);
  const CUtensorMap scales = tensor_map(*this, call.key_scales, DType::kF32, {kPage, pages}, false);
  const CUtensorMap weights =
      tensor_map(*this, call.head_weights, DType::kF32,
                 {{heads, heads}, {call.queries, 1, call.weight_stride}}, false);
  const void* unused = nullptr;
  start(*this,
        {kernels.scores, kernels.sms, kLoadThreads + 128 * kKeyGroups,
         ring_bytes(heads) + kKeyGroups * ring_bytes(kPageKeys)},
        narrowed(call.queries), narrowed(call.score_stride), narrowed(call.table_stride),
        call.lengths, call.scores, call.page_table, unused, call.schedule, queries, keys, scales,
        weights);
}

}  // namespace shoal::cuda::deep
