#include "model/loader.h"

#include <span>

namespace shoal {
namespace {

MatrixSource own_share(TensorSource& source, const TensorName& name, WeightFormat format) {
  return source.matrix(name, format)
      .part(name.own_rows.first, name.own_rows.count, name.own_columns.first,
            name.own_columns.count);
}

class Checker final : public WeightSupplier {
 public:
  explicit Checker(TensorSource& source) : source_(source) {}

  Vector vector(const std::vector<TensorName>& parts, int64_t /*size*/) override {
    for (const TensorName& part : parts) source_.vector(part);
    return {};
  }
  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override {
    for (const TensorName& part : parts) source_.matrix(part, shape.format);
    return nullptr;
  }
  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    for (int64_t index = 0; index < shape.count; ++index) {
      for (const FfnPart part : {FfnPart::kGate, FfnPart::kUp, FfnPart::kDown}) {
        source_.matrix(name.tensor(index, part), shape.format);
      }
    }
    return nullptr;
  }
  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    source_.matrix(name, shape.format);
    return nullptr;
  }

 private:
  TensorSource& source_;
};

class Packer final : public WeightSupplier {
 public:
  Packer(TensorSource& source, Device& device, const LoadProgress& progress,
         std::vector<Buffer>& vectors)
      : source_(source),
        device_(device),
        progress_(progress),
        vectors_(vectors),
        start_bytes_(device.allocated_bytes()) {}

  Vector vector(const std::vector<TensorName>& parts, int64_t size) override {
    std::vector<float> values;
    for (const TensorName& part : parts) {
      const std::vector<float> more = source_.vector(part);
      const auto own = std::span(more).subspan(part.own_rows.first, part.own_rows.count);
      values.insert(values.end(), own.begin(), own.end());
    }
    const int64_t bytes = size * int64_t{sizeof(float)};
    std::byte* memory = vectors_.emplace_back(device_.allocate(bytes)).get();
    device_.upload(memory, values.data(), bytes);
    wait_for(device_);
    return {reinterpret_cast<const float*>(memory), {size}};
  }

  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override {
    return pack(shape, MatrixReader([&](int64_t part) {
                  return own_share(source_, parts[part], shape.format);
                }));
  }

  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    return pack(shape, FfnReader([&](int64_t index, FfnPart part) {
                  return own_share(source_, name.tensor(index, part), shape.format);
                }));
  }

  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    return pack(shape, own_share(source_, name, shape.format));
  }

 private:
  template <class Shape>
  std::unique_ptr<Packed<Shape>> pack(const Shape& shape, const auto& values) {
    auto packed = device_.pack(shape, values);
    progress_(device_.allocated_bytes() - start_bytes_);
    return packed;
  }

  TensorSource& source_;
  Device& device_;
  const LoadProgress& progress_;
  std::vector<Buffer>& vectors_;
  int64_t start_bytes_;
};

}  // namespace

LoadedWeights load_weights(const Plan& plan, TensorSource& source, Device& device,
                           const LoadProgress& progress) {
  Checker checker(source);
  declare_weights(plan.model, plan.layout, plan.limits.mtp, checker);

  LoadedWeights loaded;
  Packer packer(source, device, progress, loaded.vectors);
  loaded.weights = declare_weights(plan.model, plan.layout, plan.limits.mtp, packer);
  progress(plan.bytes.weights);
  return loaded;
}

}  // namespace shoal
