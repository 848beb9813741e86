#include <fmt/ranges.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "model/tensor_source.h"

namespace shoal {
namespace {

constexpr const char* kMismatchRemedy = "use the config.json that was published with these weights";
constexpr int64_t kCodesInAWord = 8;

class CheckpointSource final : public TensorSource {
 public:
  CheckpointSource(const std::filesystem::path& folder, int64_t group)
      : files_(folder), group_(group) {}

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    MatrixSource source{.rows = name.rows, .columns = name.columns, .row_stride = name.columns};
    if (is_integer(format) && files_.has(name.name + "_packed")) {
      const int64_t words = ceil_div(name.columns, kCodesInAWord);
      const StoredTensor packed = find(name.name + "_packed", {name.rows, words});
      expect_type(packed, name.name + "_packed", packed.integer_bytes == 4, "I32");
      source.data = packed.data;
      source.row_stride = words * kCodesInAWord;
      source.integers = integers(name, 4);
      return source;
    }

    const StoredTensor tensor = find(name.name, {name.rows, name.columns});
    source.data = tensor.data;
    source.type = tensor.type;
    if (tensor.integer_bytes == 1 && is_integer(format)) {
      source.integers = integers(name, 8);
      return source;
    }
    const bool fp8 = tensor.type == DType::kFp8;
    const bool wants_fp8 = format == WeightFormat::kBlockFp8;
    expect_type(tensor, name.name,
                tensor.integer_bytes == 0 && (fp8 == wants_fp8 || is_integer(format)),
                wants_fp8 ? "FP8" : "not quantised");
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
  StoredTensor find(const std::string& name, const std::vector<int64_t>& shape) {
    StoredTensor tensor = files_.tensor(name);
    if (tensor.shape != shape) {
      throw invalid(fmt::format("{}: {} has shape {}, but config.json calls for {}", tensor.file,
                                name, tensor.shape, shape),
                    kMismatchRemedy);
    }
    return tensor;
  }

  static void expect_type(const StoredTensor& tensor, const std::string& name, bool holds,
                          const char* expected) {
    if (holds) return;
    const int64_t bytes = tensor.integer_bytes;
    throw invalid(
        fmt::format("{}: {} is {}, but config.json's quantization_config says it is {}",
                    tensor.file, name,
                    bytes > 0 ? fmt::format("I{}", 8 * bytes) : std::string(name_of(tensor.type)),
                    expected),
        bytes == 1 ? "add --quantization w8a8_int8" : kMismatchRemedy);
  }

  StoredTensor find_floats(const std::string& name, const std::vector<int64_t>& shape) {
    StoredTensor tensor = find(name, shape);
    expect_type(tensor, name, tensor.integer_bytes == 0 && tensor.type != DType::kFp8,
                "not quantised");
    return tensor;
  }

  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape) {
    const StoredTensor tensor = find_floats(name, shape);
    std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = load_as_float(tensor.type, tensor.data, i);
    }
    return values;
  }

  IntegerSource integers(const TensorName& name, int64_t bits) {
    const int64_t group = group_ > 0 ? group_ : name.columns;
    const int64_t groups = ceil_div(name.columns, group);
    const StoredTensor scales = find_floats(name.name + "_scale", {name.rows, groups});
    return {bits, group, scales.data, scales.type, groups};
  }

  Safetensors files_;
  int64_t group_;
  std::vector<float> scales_;
};

}  // namespace

std::unique_ptr<TensorSource> checkpoint_source(const std::filesystem::path& folder,
                                                const Quantization& quantization) {
  return std::make_unique<CheckpointSource>(folder, quantization.group);
}

}  // namespace shoal
