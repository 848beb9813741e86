#include "bench/gpu/peers/deep_gemm.h"

#include <cuda.h>
#include <fmt/format.h>

#include <stdexcept>

#include "bench/gpu/peers/stream.h"

namespace shoal::bench::deep {
namespace {

struct Axis {
  int64_t size;
  int64_t box;
};

decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kVersion,
                                              cudaEnableDefault, nullptr),
             "looking for cuTensorMapEncodeTiled");
  if (function == nullptr) throw std::runtime_error("the driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Of a dense array, with its innermost axis first. A swizzle is as wide as the box, in bytes.
CUtensorMap tensor_map(const void* array, DType type, std::initializer_list<Axis> axes,
                       bool swizzled) {
  static const auto encode = find_encoder();
  cuuint64_t sizes[3];
  cuuint64_t strides[3];
  cuuint32_t box[3];
  const cuuint32_t every_element[3] = {1, 1, 1};
  cuuint32_t rank = 0;
  int64_t bytes = size_of(type);
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    box[rank] = static_cast<cuuint32_t>(axis.box);
    strides[rank++] = bytes *= axis.size;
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
      encode(&map, element, rank, const_cast<void*>(array), sizes, strides, box, every_element,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw std::runtime_error(fmt::format("CUDA error {} for a tensor map of {} x {} in {} x {}",
                                       static_cast<int>(status), sizes[1], sizes[0], box[1],
                                       box[0]));
}

void require_sms() {
  int sms = 0;
  check_cuda(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  if (sms == kSms) return;
  throw std::runtime_error(fmt::format("it is built for {} SMs, and this GPU has {}", kSms, sms));
}

void run(cudaStream_t stream, const GemmKernel& kernel, const Product& op) {
  const ProductShape& shape = op.shape;
  const Tile& tile = kernel.tile;
  const DType type = shape.fp8() ? DType::kFp8 : DType::kBF16;
  const Axis depth{shape.k, kStepBytes / shape.value_bytes()};
  const Axis rows{shape.all_rows(), tile.m};
  const CUtensorMap in = tensor_map(op.input(), type, {depth, rows}, true);
  const CUtensorMap weights =
      tensor_map(op.weights, type, {depth, {shape.groups * shape.n, tile.n}}, true);
  const CUtensorMap out =
      tensor_map(op.out, DType::kBF16, {{shape.n, tile.out_swizzle() / 2}, rows}, true);
  const auto m = static_cast<uint32_t>(shape.slab_rows());
  const auto n = static_cast<uint32_t>(shape.n);
  const auto k = static_cast<uint32_t>(shape.k);
  const LaunchShape grid{kSms, kLoadThreads + tile.math_threads(),
                         pipeline_of(shape, tile).shared_bytes, tile.cluster()};
  if (!shape.fp8()) {
    return launch(stream, kernel.entry, grid, op.layout, m, n, k, in, weights, out);
  }
  const CUtensorMap in_scales =
      tensor_map(op.rounded.scales, DType::kF32,
                 {{op.rounded.scale_stride(), tile.m}, {op.rounded.scale_rows(), 1}}, false);
  launch(stream, kernel.entry, grid, op.weight_scales, op.layout, m, n, k, in, weights, out,
         in_scales);
}

std::string name_of(const Tile& tile) {
  constexpr const char* kMulticasts[] = {"", " A", " B"};
  return fmt::format("{}x{}{}", tile.m, tile.n, kMulticasts[static_cast<int>(tile.multicast)]);
}

}  // namespace

std::vector<Way> ways(cudaStream_t stream, const ProductShape& shape) {
  require_sms();
  std::vector<Way> found;
  for (const GemmKernel& kernel : gemm_kernels()) {
    if (kernel.shape != shape) continue;
    found.push_back({name_of(kernel.tile), [=](const Product& op) { run(stream, kernel, op); }});
  }
  if (found.empty()) throw std::runtime_error("deep_gemm_kernels.cu has no kernel for this shape");
  return found;
}

void plan(cudaStream_t stream, const IndexScores& op) {
  require_sms();
  if (op.sequences > kMostIndexSequences) {
    throw std::runtime_error(fmt::format("it is built for {} sequences", kMostIndexSequences));
  }
  const auto sequences = static_cast<uint32_t>(op.sequences);
  const uint32_t queries = 1;
  const bool lengths_by_query = true;
  const void* unused = nullptr;
  launch(stream, index_schedule_kernel(), {1, 32, 4 * kMostIndexSequences}, sequences, queries,
         lengths_by_query, op.lengths, unused, op.schedule);
}

void run(cudaStream_t stream, const IndexScores& op) {
  // The queries have a ring, and so has each group's keys. A stage is 64 rows and their factors,
  // which take a whole KiB, as do a ring's barriers.
  static_assert(kIndexHeads == kIndexPage);
  constexpr int kRingBytes = kIndexStages * (kIndexPage * kIndexWidth + 1024) + 1024;
  constexpr Axis kWidth{kIndexWidth, kIndexWidth};
  constexpr Axis kHeads{kIndexHeads, kIndexHeads};
  constexpr Axis kPage{kIndexPage, kIndexPage};
  const CUtensorMap queries = tensor_map(op.queries, DType::kFp8,
                                         {kWidth, {op.sequences * kIndexHeads, kIndexHeads}}, true);
  const CUtensorMap keys = tensor_map(op.keys, DType::kFp8, {kWidth, kPage, {op.pages, 1}}, true);
  const CUtensorMap scales = tensor_map(op.key_scales, DType::kF32, {kPage, {op.pages, 1}}, false);
  const CUtensorMap weights =
      tensor_map(op.head_weights, DType::kF32, {kHeads, {op.sequences, 1}}, false);
  const auto sequences = static_cast<uint32_t>(op.sequences);
  const auto score_stride = static_cast<uint32_t>(op.score_stride);
  const auto table_stride = static_cast<uint32_t>(op.table_stride);
  const void* unused = nullptr;
  launch(stream, index_scores_kernel(),
         {kSms, kLoadThreads + 128 * kIndexGroups, (1 + kIndexGroups) * kRingBytes}, sequences,
         score_stride, table_stride, op.lengths, op.scores, op.page_table, unused, op.schedule,
         queries, keys, scales, weights);
}

}  // namespace shoal::bench::deep
