#include "bench/gpu/peers/deep_gemm.h"

#include <cuda.h>
#include <fmt/format.h>

#include <stdexcept>

#include "bench/gpu/peers/stream.h"

namespace shoal::bench::deep {
namespace {

decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kVersion,
                                              cudaEnableDefault, nullptr),
             "looking for cuTensorMapEncodeTiled");
  if (function == nullptr) throw std::runtime_error("the driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

Launcher launcher_on(cudaStream_t stream) {
  static const auto encode = find_encoder();
  return {encode, [stream](const KernelLaunch& kernel) {
            launch_with(stream, kernel.entry,
                        {kernel.blocks, kernel.threads, kernel.shared_bytes, kernel.cluster},
                        const_cast<const void**>(kernel.parameters));
          }};
}

void require_sms() {
  int sms = 0;
  check_cuda(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  if (sms == kSms) return;
  throw std::runtime_error(fmt::format("it is built for {} SMs, and this GPU has {}", kSms, sms));
}

void run(cudaStream_t stream, const GemmKernel& kernel, const Product& op) {
  const ProductShape& shape = op.shape;
  launcher_on(stream).multiply(kernel, {.groups = shape.groups,
                                        .rows = shape.all_rows(),
                                        .n = shape.n,
                                        .k = shape.k,
                                        .in = op.input(),
                                        .in_stride = shape.k,
                                        .in_scales = op.rounded.scales,
                                        .weights = op.weights,
                                        .weight_scales = op.weight_scales,
                                        .layout = op.layout,
                                        .out = op.out,
                                        .out_stride = shape.n});
}

std::string name_of(const Tile& tile) {
  constexpr const char* kMulticasts[] = {"", " A", " B"};
  return fmt::format("{}x{}{}", tile.m, tile.n, kMulticasts[static_cast<int>(tile.multicast)]);
}

}  // namespace

std::vector<Way> ways(cudaStream_t stream, const ProductShape& shape) {
  require_sms();
  std::vector<Way> found;
  for (const auto& [built_for, kernel] : gemm_kernels()) {
    if (built_for != shape) continue;
    found.push_back(
        {name_of(kernel.build.tile), [=](const Product& op) { run(stream, kernel, op); }});
  }
  if (found.empty()) throw std::runtime_error("deep_gemm_kernels.cu has no kernel for this shape");
  return found;
}

void plan(cudaStream_t stream, const IndexCall& op) {
  require_sms();
  if (op.queries > kMostQueries) {
    throw std::runtime_error(fmt::format("it is built for {} sequences", kMostQueries));
  }
  launcher_on(stream).schedule(index_kernels(), op);
}

void run(cudaStream_t stream, const IndexCall& op) {
  launcher_on(stream).score(index_kernels(), op);
}

}  // namespace shoal::bench::deep
