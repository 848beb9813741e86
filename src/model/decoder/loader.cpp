#include "model/decoder/loader.h"

#include <algorithm>
#include <span>

#include "model/checkpoint/finite_check.h"
#include "model/checkpoint/matrix_rounder.h"

namespace shoal {
namespace {

class Lister : public WeightSupplier {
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
    for (int64_t part = 0; part < std::ssize(parts); ++part)
      uses.push_back({parts[part], shape.format_of(part), drafts_});
    return nullptr;
  }
  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    for (int64_t index = 0; index < shape.count; ++index) {
      for (const FfnPart part : kFfnParts)
        uses.push_back({name.tensor(index, part), shape.format_of(part), drafts_});
    }
    return nullptr;
  }
  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    for (const TensorUse& part : mla_up_parts(name, shape))
      uses.push_back({part.name, part.format, drafts_});
    return nullptr;
  }

  std::vector<TensorUse> uses;

 protected:
  bool drafts_ = false;
};

// Finds the slots that must hold another expert, and names each as an FFN of its own.
class SlotFinder final : public Lister {
 public:
  using Visit = std::function<void(const FfnName&, const FfnShape&, int64_t slot, bool drafts)>;

  SlotFinder(const HeldExperts& held, const ModelWeights& weights, Visit visit)
      : held_(held), weights_(weights), visit_(std::move(visit)) {}

  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    if (name.experts.empty() || weights_.layers[name.layer].ffn->experts() == nullptr)
      return nullptr;
    FfnShape one = shape;
    one.count = 1;
    for (int64_t slot = 0; slot < shape.count; ++slot) {
      if (name.experts[slot] == held_[name.layer][slot]) continue;
      FfnName own = name;
      own.experts = {name.experts[slot]};
      visit_(own, one, slot, drafts_);
    }
    return nullptr;
  }

 private:
  const HeldExperts& held_;
  const ModelWeights& weights_;
  Visit visit_;
};

// Reads each weight, and leaves it to a subclass where that goes.
class WeightReader : public WeightSupplier {
 public:
  explicit WeightReader(TensorSource& source) : source_(source) {}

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

  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override {
    return pack(shape, [&](int64_t part) { return read(parts[part], shape.format_of(part)); });
  }

  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    return pack(shape, [&](int64_t index, FfnPart part) {
      return read(name.tensor(index, part), shape.format_of(part), part);
    });
  }

  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override {
    const std::vector<TensorUse> parts = mla_up_parts(name, shape);
    return pack(shape, [&](int64_t part) { return read(parts[part].name, *parts[part].format); });
  }

 protected:
  virtual const std::byte* put(std::span<const std::byte> values) = 0;
  virtual std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& values) = 0;
  virtual std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& values) = 0;
  virtual std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& values) = 0;
  // A NaN in one token's row harms only that token, and the trial step finds one in the head.
  virtual bool must_be_finite(TensorRole role) const {
    return role != TensorRole::kEmbedding && role != TensorRole::kHead;
  }

  template <class T>
  const T* upload(const std::vector<T>& values) {
    return reinterpret_cast<const T*>(put(std::as_bytes(std::span(values))));
  }

  TensorSource& source_;

 private:
  MatrixSource read(const TensorName& name, WeightFormat format, std::optional<FfnPart> part = {}) {
    const MatrixSource values = source_.matrix(name, format);
    if (part == FfnPart::kGate) rounder_.begin_ffn();
    const bool rounds = is_blocked(format) && values.format != format;
    if (is_integer(format) || rounds || must_be_finite(name.role))
      require_finite_values(name.name, values);
    return rounds ? rounder_.round(values, format, name.role, part) : values;
  }

  MatrixRounder rounder_;
};

// Into new memory.
class Packer final : public WeightReader {
 public:
  Packer(TensorSource& source, Device& device, const LoadProgress& progress, LoadedWeights& loaded)
      : WeightReader(source),
        device_(device),
        progress_(progress),
        loaded_(loaded),
        start_bytes_(device.allocated_bytes()) {}

  NgramTable table(const TensorName& name, int64_t vocab) override {
    HostTable& host = loaded_.tables.emplace_back(source_.table(name));
    const int64_t runs = name.columns / kNgramScaleRun;
    host.classes.resize(vocab);
    if (host.format) {
      const int64_t bytes = source_bytes(name.columns, *host.format);
      NgramTable table{.decode = blocks::RowDecoder(*host.format)};
      table.stored = {reinterpret_cast<const uint8_t*>(map(host.codes, name.rows * bytes)),
                      {name.rows, bytes}};
      table.classes = {upload(host.classes), {vocab}};
      return table;
    }
    return {
        {reinterpret_cast<const Fp8*>(map(host.codes, name.rows * name.columns)),
         {name.rows, name.columns}},
        {reinterpret_cast<const uint8_t*>(map(host.scales, name.rows * runs)), {name.rows, runs}},
        {upload(host.classes), {vocab}}};
  }

 private:
  const std::byte* put(std::span<const std::byte> values) override {
    std::byte* memory = loaded_.vectors.emplace_back(device_.allocate(std::ssize(values))).get();
    device_.upload(memory, values.data(), std::ssize(values));
    wait_for(device_);
    return memory;
  }

  const std::byte* map(const std::shared_ptr<std::byte>& pages, int64_t bytes) {
    return loaded_.mapped.emplace_back(device_.map_host(pages.get(), bytes)).get();
  }

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& values) override {
    return listed(device_.pack(shape, values));
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& values) override {
    return listed(device_.pack(shape, values));
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& values) override {
    return listed(device_.pack(shape, values));
  }

  template <class Weights>
  std::unique_ptr<Weights> listed(std::unique_ptr<Weights> packed) {
    loaded_.packed.emplace_back(packed.get());
    progress_(device_.allocated_bytes() - start_bytes_);
    return packed;
  }

  Device& device_;
  const LoadProgress& progress_;
  LoadedWeights& loaded_;
  int64_t start_bytes_;
};

// Over what a Packer gave, which is declared again in the same order.
class Repacker final : public WeightReader {
 public:
  Repacker(TensorSource& source, Device& device, const LoadProgress& progress,
           const LoadedWeights& loaded, bool has_tied_head)
      : WeightReader(source),
        device_(device),
        progress_(progress),
        loaded_(loaded),
        has_tied_head_(has_tied_head) {}

  NgramTable table(const TensorName& name, int64_t /*vocab*/) override {
    const HostTable& host = loaded_.tables.at(tables_++);
    source_.read_table_over(name, host);
    upload(host.classes);
    return {};
  }

 private:
  // No trial step follows.
  bool must_be_finite(TensorRole role) const override {
    return role != TensorRole::kEmbedding || has_tied_head_;
  }

  const std::byte* put(std::span<const std::byte> values) override {
    std::byte* memory = loaded_.vectors.at(vectors_++).get();
    device_.upload(memory, values.data(), std::ssize(values));
    wait_for(device_);
    return memory;
  }

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& values) override {
    return repack(shape, values);
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& values) override {
    return repack(shape, values);
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& values) override {
    return repack(shape, values);
  }

  template <class Shape>
  std::unique_ptr<Packed<Shape>> repack(const Shape& shape, const auto& values) {
    Packed<Shape>& packed = *std::get<Packed<Shape>*>(loaded_.packed.at(packed_++));
    SHOAL_CHECK(packed.shape() == shape, "weights are declared in another order");
    device_.repack(packed, values);
    progress_(bytes_ += device_.sizing().packed_bytes(shape));
    return nullptr;
  }

  Device& device_;
  const LoadProgress& progress_;
  const LoadedWeights& loaded_;
  const bool has_tied_head_;
  size_t vectors_ = 0;
  size_t packed_ = 0;
  size_t tables_ = 0;
  int64_t bytes_ = 0;
};

// A slot whose expert is unknown gets any, since nothing is routed to it.
Layout holding(Layout layout, const ModelConfig& model, const HeldExperts& held) {
  std::vector<balance::Placement> placements;
  for (int64_t layer = 0; layer < std::ssize(held); ++layer) {
    balance::Placement& placement =
        placements.emplace_back(layout.placement_of(layer, model.moe->experts));
    std::ranges::transform(held[layer], placement.begin() + layout.slots().first,
                           [](int32_t expert) { return std::max(expert, 0); });
  }
  layout.placements = std::move(placements);
  return layout;
}

}  // namespace

std::vector<TensorUse> tensor_uses(const ModelConfig& model, const Layout& layout, bool with_mtp) {
  Lister lister;
  declare_weights(model, layout, with_mtp, lister);
  return std::move(lister.uses);
}

std::vector<AdapterSite> all_adapter_sites(const ModelConfig& model) {
  Lister lister;
  return declare_weights(model, make_layout(model, {}), false, lister).sites;
}

Fingerprint fingerprint_of(const ModelConfig& model, bool with_mtp, TensorSource& source) {
  return source.fingerprint(tensor_uses(model, make_layout(model, {}), with_mtp));
}

void load_experts(const ModelConfig& model, const Layout& layout, const HeldExperts& held,
                  const ModelWeights& weights, const OpenSource& open, Device& device) {
  const auto for_each_slot = [&](SlotFinder::Visit visit) {
    SlotFinder finder(held, weights, std::move(visit));
    declare_weights(model, layout, weights.drafter != nullptr, finder);
  };
  Lister lister;
  for_each_slot([&](const FfnName& name, const FfnShape& shape, int64_t, bool drafts) {
    if (drafts) lister.begin_drafter();
    lister.ffns(name, shape);
  });
  if (lister.uses.empty()) return;

  const std::unique_ptr<TensorSource> source = open(lister.uses);
  source->begin_reading(lister.uses);
  const LoadProgress unseen = [](int64_t) {};
  LoadedWeights unkept;
  Packer packer(*source, device, unseen, unkept);
  for_each_slot([&](const FfnName& name, const FfnShape& shape, int64_t slot, bool) {
    const std::unique_ptr<Ffns> packed = packer.ffns(name, shape);
    const auto from = packed->memory_of(0);
    const auto to = weights.layers[name.layer].ffn->experts()->memory_of(slot);
    SHOAL_CHECK(from.size() == to.size());
    for (size_t piece = 0; piece < to.size(); ++piece) {
      SHOAL_CHECK(from[piece].size() == to[piece].size());
      device.upload(to[piece].data(), from[piece].data(), std::ssize(to[piece]));
    }
    wait_for(device);
  });
  source->end_reading();
}

LoadedWeights load_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                           TensorSource& source, Device& device, const LoadProgress& progress) {
  source.begin_reading(tensor_uses(model, layout, with_mtp));
  LoadedWeights loaded{.layout = layout};
  Packer packer(source, device, progress, loaded);
  loaded.weights = declare_weights(model, layout, with_mtp, packer);
  source.end_reading();
  return loaded;
}

void reload_weights(const ModelConfig& model, const HeldExperts& held, TensorSource& source,
                    Device& device, const LoadProgress& progress, LoadedWeights& loaded) {
  const Layout layout = holding(loaded.layout, model, held);
  const bool with_mtp = loaded.weights.drafter != nullptr;
  source.begin_reading(tensor_uses(model, layout, with_mtp));
  wait_for(device);
  Repacker repacker(source, device, progress, loaded, model.tied_embeddings);
  loaded.weights.rope_factors = declare_weights(model, layout, with_mtp, repacker).rope_factors;
  source.end_reading();
  wait_for(device);
}

}  // namespace shoal
