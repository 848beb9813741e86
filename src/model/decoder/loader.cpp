#include "model/decoder/loader.h"

#include <span>

#include "model/checkpoint/finite_check.h"

namespace shoal {
namespace {

class Lister final : public WeightSupplier {
 public:
  void begin_drafter() override { drafts_ = true; }
  Vector vector(const std::vector<TensorName>& parts, int64_t /*size*/,
                const Adjust& /*adjust*/) override {
    for (const TensorName& part : parts) uses.push_back({part, std::nullopt, drafts_});
    return {};
  }
  View<const int32_t, 1> ids(const std::optional<TensorName>& name, int64_t /*size*/,
                             const Adjust& /*adjust*/) override {
    if (name) uses.push_back({*name, std::nullopt, drafts_});
    return {};
  }
  NgramTable table(const TensorName& name, int64_t /*vocab*/) override {
    uses.push_back({name, std::nullopt, drafts_});
    return {};
  }
  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override {
    for (const TensorName& part : parts) uses.push_back({part, shape.format, drafts_});
    return nullptr;
  }
  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    for (int64_t index = 0; index < shape.count; ++index) {
      for (const FfnPart part : {FfnPart::kGate, FfnPart::kUp, FfnPart::kDown}) {
        uses.push_back({name.tensor(index, part), shape.format, drafts_});
      }
    }
    return nullptr;
  }
  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    uses.push_back({name, shape.format, drafts_});
    return nullptr;
  }

  std::vector<TensorUse> uses;

 private:
  bool drafts_ = false;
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

  Vector vector(const std::vector<TensorName>& parts, int64_t size, const Adjust& adjust) override {
    std::vector<float> values;
    for (const TensorName& part : parts) {
      const std::vector<float> more = source_.vector(part);
      require_finite(part.name, more);
      const auto own = std::span(more).subspan(part.own_rows.first * part.row_values(),
                                               part.own_rows.count * part.row_values());
      values.insert(values.end(), own.begin(), own.end());
    }
    if (adjust) adjust(values);
    return {upload(values), {size}};
  }

  View<const int32_t, 1> ids(const std::optional<TensorName>& name, int64_t size,
                             const Adjust& adjust) override {
    std::vector<float> values;
    if (name) {
      values = source_.vector(*name);
      require_ids(name->name, values, name->id_limit);
    }
    if (adjust) adjust(values);
    return {upload(std::vector<int32_t>(values.begin(), values.end())), {size}};
  }

  NgramTable table(const TensorName& name, int64_t vocab) override {
    HostTable host = source_.table(name);
    const int64_t runs = name.columns / kNgramScaleRun;
    host.classes.resize(vocab);
    return {
        {reinterpret_cast<const Fp8*>(map(host.codes, name.rows * name.columns)),
         {name.rows, name.columns}},
        {reinterpret_cast<const uint8_t*>(map(host.scales, name.rows * runs)), {name.rows, runs}},
        {upload(host.classes), {vocab}}};
  }

  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override {
    return pack(shape, MatrixReader([&](int64_t part) { return read(parts[part], shape.format); }));
  }

  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    return pack(shape, FfnReader([&](int64_t index, FfnPart part) {
                  return read(name.tensor(index, part), shape.format);
                }));
  }

  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    return pack(shape, read(name, shape.format));
  }

 private:
  template <class T>
  const T* upload(const std::vector<T>& values) {
    const int64_t bytes = std::ssize(values) * int64_t{sizeof(T)};
    std::byte* memory = vectors_.emplace_back(device_.allocate(bytes)).get();
    device_.upload(memory, values.data(), bytes);
    wait_for(device_);
    return reinterpret_cast<const T*>(memory);
  }

  // The host's pages stay until the device has let go of them.
  const std::byte* map(const std::shared_ptr<std::byte>& pages, int64_t bytes) {
    Buffer mapped = device_.map_host(pages.get(), bytes);
    const auto unmap = [pages, release = mapped.get_deleter()](std::byte* start) {
      release(start);
    };
    return vectors_.emplace_back(mapped.release(), unmap).get();
  }

  MatrixSource read(const TensorName& name, WeightFormat format) {
    const MatrixSource values = source_.matrix(name, format);
    // A NaN in one token's row harms only that token, and the trial step finds one in the head.
    const bool is_vocabulary =
        name.role == TensorRole::kEmbedding || name.role == TensorRole::kHead;
    if (is_integer(format) || !is_vocabulary) require_finite_values(name.name, values);
    return values;
  }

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

std::vector<TensorUse> tensor_uses(const ModelConfig& model, const Layout& layout, bool with_mtp) {
  Lister lister;
  declare_weights(model, layout, with_mtp, lister);
  return std::move(lister.uses);
}

Fingerprint fingerprint_of(const ModelConfig& model, bool with_mtp, TensorSource& source) {
  return source.fingerprint(tensor_uses(model, make_layout(model, {}), with_mtp));
}

LoadedWeights load_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                           TensorSource& source, Device& device, const LoadProgress& progress) {
  source.begin_reading(tensor_uses(model, layout, with_mtp));
  LoadedWeights loaded;
  Packer packer(source, device, progress, loaded.vectors);
  loaded.weights = declare_weights(model, layout, with_mtp, packer);
  source.end_reading();
  return loaded;
}

}  // namespace shoal
