#include <fmt/ranges.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "model/tensor_source.h"

namespace shoal {
namespace {

constexpr const char* kMismatchRemedy = "use the config.json that was published with these weights";

class CheckpointSource final : public TensorSource {
 public:
  explicit CheckpointSource(const std::filesystem::path& folder) : files_(folder) {}

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    const bool fp8 = format == WeightFormat::kBlockFp8;
    const StoredTensor tensor = find(name.name, {name.rows, name.columns}, fp8);
    MatrixSource source{tensor.data, tensor.type, name.rows, name.columns, name.columns};
    if (fp8) {
      source.scale_stride = ceil_div(name.columns, kFp8Block);
      scales_ =
          floats(name.name + "_scale_inv", {ceil_div(name.rows, kFp8Block), source.scale_stride});
      source.scales = scales_.data();
    }
    return source;
  }

  std::vector<float> vector(const TensorName& name) override {
    return floats(name.name, {name.rows});
  }

 private:
  StoredTensor find(const std::string& name, const std::vector<int64_t>& shape, bool fp8) {
    StoredTensor tensor = files_.tensor(name);
    if (tensor.shape != shape) {
      throw invalid(fmt::format("{}: {} has shape {}, but config.json calls for {}", tensor.file,
                                name, tensor.shape, shape),
                    kMismatchRemedy);
    }
    if ((tensor.type == DType::kFp8) != fp8) {
      throw invalid(fmt::format("{}: {} is {}, but config.json's quantization_config says it is {}",
                                tensor.file, name, name_of(tensor.type), fp8 ? "FP8" : "not FP8"),
                    kMismatchRemedy);
    }
    return tensor;
  }

  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape) {
    const StoredTensor tensor = find(name, shape, false);
    std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = load_as_float(tensor.type, tensor.data, i);
    }
    return values;
  }

  Safetensors files_;
  std::vector<float> scales_;
};

}  // namespace

std::unique_ptr<TensorSource> checkpoint_source(const std::filesystem::path& folder) {
  return std::make_unique<CheckpointSource>(folder);
}

}  // namespace shoal
