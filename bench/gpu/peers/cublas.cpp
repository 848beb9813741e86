#include "bench/gpu/peers/cublas.h"

#include <stdexcept>

#if __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <memory>

// The library's function of this name, and a call to it that throws unless it succeeds.
#define CUBLAS_FUNCTION(name) reinterpret_cast<decltype(&(name))>(cublas_function(#name))
#define CUBLAS_CALL(name, ...) check_cublas(CUBLAS_FUNCTION(name)(__VA_ARGS__), #name)

namespace shoal::bench {
namespace {

constexpr int kProposals = 4;
constexpr size_t kWorkspaceBytes = 32 * kMiB;  // What NVIDIA advises for Hopper.

void* open_cublas() {
  for (const char* folder : {"", "/usr/local/cuda/lib64/"}) {
    for (const int version : {13, 12}) {
      const std::string path = fmt::format("{}libcublasLt.so.{}", folder, version);
      if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
  }
  throw std::runtime_error("libcublasLt.so.13 or .12 is not on the library path");
}

void* cublas_function(const char* name) {
  static void* const library = open_cublas();
  if (void* function = dlsym(library, name)) return function;
  throw std::runtime_error(fmt::format("the library lacks {}", name));
}

void check_cublas(cublasStatus_t status, const char* name) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(
      fmt::format("{} from {}", CUBLAS_FUNCTION(cublasLtGetStatusName)(status), name));
}

cublasLtHandle_t cublas_handle() {
  static cublasLtHandle_t handle = nullptr;
  if (handle == nullptr) CUBLAS_CALL(cublasLtCreate, &handle);
  return handle;
}

std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout_of(cudaDataType type, int64_t inner,
                                                        int64_t outer) {
  cublasLtMatrixLayout_t layout = nullptr;
  CUBLAS_CALL(cublasLtMatrixLayoutCreate, &layout, type, inner, outer, inner);
  return {layout, CUBLAS_FUNCTION(cublasLtMatrixLayoutDestroy)};
}

// cuBLAS counts by columns, so its A is the weights and its B the input. Its layouts for scales are
// then DeepGEMM's, as long as K / 128 is a multiple of 4.
class Matmul {
 public:
  Matmul(Stream& stream, const ProductShape& shape)
      : stream_(stream.handle()),
        workspace_(stream.allocate<std::byte>(kWorkspaceBytes)),
        weights_(layout_of(shape.fp8() ? CUDA_R_8F_E4M3 : CUDA_R_16BF, shape.k, shape.n)),
        in_(layout_of(shape.fp8() ? CUDA_R_8F_E4M3 : CUDA_R_16BF, shape.k, shape.rows)),
        out_(layout_of(CUDA_R_16BF, shape.n, shape.rows)) {
    cublasLtMatmulDesc_t operation = nullptr;
    CUBLAS_CALL(cublasLtMatmulDescCreate, &operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    operation_ = {operation, CUBLAS_FUNCTION(cublasLtMatmulDescDestroy)};
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (!shape.fp8()) return;
    set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  }

  std::vector<cublasLtMatmulHeuristicResult_t> proposals(const Product& example) {
    point_to_scales(example);
    cublasLtMatmulPreference_t preference = nullptr;
    CUBLAS_CALL(cublasLtMatmulPreferenceCreate, &preference);
    const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> owned(
        preference, CUBLAS_FUNCTION(cublasLtMatmulPreferenceDestroy));
    CUBLAS_CALL(cublasLtMatmulPreferenceSetAttribute, preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                sizeof(kWorkspaceBytes));
    std::vector<cublasLtMatmulHeuristicResult_t> results(kProposals);
    int count = 0;
    CUBLAS_CALL(cublasLtMatmulAlgoGetHeuristic, cublas_handle(), operation_.get(), weights_.get(),
                in_.get(), out_.get(), out_.get(), preference, kProposals, results.data(), &count);
    results.resize(count);
    return results;
  }

  void run(const cublasLtMatmulAlgo_t& algorithm, const Product& op) {
    const float one = 1;
    const float zero = 0;
    point_to_scales(op);
    CUBLAS_CALL(cublasLtMatmul, cublas_handle(), operation_.get(), &one, op.weights, weights_.get(),
                op.input(), in_.get(), &zero, op.out, out_.get(), op.out, out_.get(), &algorithm,
                workspace_, kWorkspaceBytes, stream_);
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    CUBLAS_CALL(cublasLtMatmulDescSetAttribute, operation_.get(), attribute,
                static_cast<const void*>(&value), sizeof(T));
  }

  void point_to_scales(const Product& op) {
    if (!op.shape.fp8()) return;
    set<const void*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.weight_scales);
    set<const void*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.rounded.scales);
  }

  cudaStream_t stream_;
  void* workspace_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> weights_, in_, out_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
};

}  // namespace

std::vector<Way> cublas_ways(Stream& stream, const Product& example) {
  const auto matmul = std::make_shared<Matmul>(stream, example.shape);
  const size_t version = CUBLAS_FUNCTION(cublasLtGetVersion)();
  std::vector<Way> ways;
  for (const cublasLtMatmulHeuristicResult_t& proposal : matmul->proposals(example)) {
    if (proposal.state != CUBLAS_STATUS_SUCCESS) continue;
    ways.push_back({fmt::format("proposal {} of version {}", ways.size() + 1, version),
                    [matmul, proposal](const Product& op) { matmul->run(proposal.algo, op); }});
  }
  if (ways.empty()) throw std::runtime_error("it has no kernel for this shape");
  return ways;
}

}  // namespace shoal::bench

#else

namespace shoal::bench {

std::vector<Way> cublas_ways(Stream& /*stream*/, const Product& /*example*/) {
  throw std::runtime_error("the module was built without its headers, which need micromamba");
}

}  // namespace shoal::bench

#endif
