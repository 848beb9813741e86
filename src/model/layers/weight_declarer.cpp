#include "model/layers/weight_declarer.h"

#include <fmt/format.h>

namespace shoal {

TensorName FfnName::tensor(int64_t index, FfnPart part) const {
  const std::string at = experts.empty() ? module : fmt::format("{}.{}", module, experts[index]);
  const auto weight = [&](const std::string& name) {
    return fmt::format("{}.{}.weight", at, name);
  };
  if (part == FfnPart::kDown) {
    return {weight(parts.down), hidden, width, {0, hidden}, own_width, TensorRole::kOutput};
  }
  return {weight(part == FfnPart::kGate ? parts.gate : parts.up), width, hidden, own_width};
}

WeightDeclarer::WeightDeclarer(const ModelConfig& model, const Layout& layout, int64_t layer,
                               WeightSupplier& supplier)
    : model_(model),
      layout_(layout),
      layer_(layer),
      prefix_(layer < model.layer_count() || model.names.mtp.layer.empty()
                  ? fmt::format("{}.{}.", model.names.layers, layer)
                  : model.names.mtp.layer + "."),
      supplier_(supplier) {}

// With fewer ways than the attention group has ranks, neighbours hold the same part.
Range WeightDeclarer::attention_share(int64_t size, int64_t ways) const {
  return {layout_.attention_rank() * ways / layout_.attention_tp * (size / ways), size / ways};
}

Vector WeightDeclarer::vector(const std::string& tensor, int64_t size) const {
  return supplier_.vector({{prefix_ + tensor, size}}, size);
}

Vector WeightDeclarer::vector_share(const std::string& tensor, int64_t size, int64_t ways) const {
  const Range own = attention_share(size, ways);
  return supplier_.vector({{prefix_ + tensor, size, 0, own}}, own.count);
}

View<const float, 2> WeightDeclarer::floats(const std::string& tensor, int64_t rows,
                                            int64_t columns) const {
  return {supplier_.vector({{prefix_ + tensor, rows, columns}}, rows * columns).data,
          {rows, columns}};
}

View<const int32_t, 2> WeightDeclarer::ids(const std::string& tensor, int64_t rows, int64_t columns,
                                           int64_t limit) const {
  return supplier_.ids(
      {.name = prefix_ + tensor, .rows = rows, .columns = columns, .id_limit = limit});
}

Vector WeightDeclarer::biases(const std::vector<Projection>& parts) const {
  std::vector<TensorName> names;
  int64_t size = 0;
  for (const Projection& part : parts) {
    names.push_back(
        {prefix_ + part.module + ".bias", part.rows, 0, attention_share(part.rows, part.row_ways)});
    size += part.rows / part.row_ways;
  }
  return supplier_.vector(names, size);
}

std::unique_ptr<Matrix> WeightDeclarer::matrix(const std::vector<Projection>& parts,
                                               int64_t columns) const {
  MatrixShape shape{.columns = columns};
  std::vector<TensorName> names;
  std::vector<std::string> modules;
  for (const Projection& part : parts) {
    const std::string& module = modules.emplace_back(prefix_ + part.module);
    names.push_back(
        {module + ".weight", part.rows, columns, attention_share(part.rows, part.row_ways)});
    shape.part_rows.push_back(part.rows / part.row_ways);
  }
  shape.format = model_.quantization.format_of(modules);
  return supplier_.matrix(names, shape);
}

std::vector<std::unique_ptr<Matrix>> WeightDeclarer::grouped(const Projection& whole,
                                                             int64_t columns,
                                                             int64_t groups) const {
  const std::string module = prefix_ + whole.module;
  const int64_t rows = whole.rows / groups;
  const Range own = attention_share(groups, layout_.attention_tp);
  std::vector<std::unique_ptr<Matrix>> matrices;
  for (int64_t group = own.first; own.holds(group); ++group) {
    matrices.push_back(
        supplier_.matrix({{module + ".weight", whole.rows, columns, {group * rows, rows}}},
                         {{rows}, columns, model_.quantization.format_of({module})}));
  }
  return matrices;
}

std::unique_ptr<Matrix> WeightDeclarer::attention_output(const std::string& module,
                                                         int64_t columns) const {
  const int64_t rows = model_.hidden;
  const Range own = attention_share(columns, layout_.attention_tp);
  return supplier_.matrix(
      {{prefix_ + module + ".weight", rows, columns, {0, rows}, own, TensorRole::kOutput}},
      {{rows}, own.count, model_.quantization.format_of({prefix_ + module})});
}

std::unique_ptr<Matrix> WeightDeclarer::into_fp32(const std::string& module, int64_t rows,
                                                  int64_t columns) const {
  return supplier_.matrix({{prefix_ + module + ".weight", rows, columns}},
                          {{rows}, columns, model_.quantization.format_for_fp32(prefix_ + module)});
}

std::unique_ptr<Matrix> WeightDeclarer::unquantized(const std::vector<Projection>& parts,
                                                    int64_t columns) const {
  MatrixShape shape{.columns = columns};
  std::vector<TensorName> names;
  for (const Projection& part : parts) {
    names.push_back({prefix_ + part.module + ".weight", part.rows, columns});
    shape.part_rows.push_back(part.rows);
  }
  return supplier_.matrix(names, shape);
}

std::unique_ptr<MlaUp> WeightDeclarer::mla_up(const std::string& module,
                                              const MlaUpShape& whole) const {
  const std::string at = prefix_ + module;
  MlaUpShape shape = whole;
  shape.heads /= layout_.attention_tp;
  shape.format = model_.quantization.format_of({at});
  // It is small, and is read in two directions, so it is never rounded to 4 bits.
  const bool rounded = shape.format != model_.quantization.stored_format(at);
  if (rounded && is_integer(shape.format)) shape.format = WeightFormat::kInt8;
  const int64_t rows = whole.heads * (whole.nope + whole.value);
  return supplier_.mla_up(
      {at + ".weight", rows, whole.latent, attention_share(rows, layout_.attention_tp)}, shape);
}

std::unique_ptr<Ffns> WeightDeclarer::ffns(const std::string& module, int64_t width, int64_t ways,
                                           float limit, const std::vector<int32_t>& experts) const {
  const TensorNames::FfnParts& parts = model_.names.ffn_parts;
  const Range own{layout_.rank % ways * (width / ways), width / ways};
  const std::string first = prefix_ + module + (experts.empty() ? "." : ".0.");
  const WeightFormat format =
      model_.quantization.format_of({first + parts.gate, first + parts.up, first + parts.down});
  return supplier_.ffns(
      {prefix_ + module, parts, model_.hidden, width, own, experts},
      {std::max<int64_t>(std::ssize(experts), 1), model_.hidden, own.count, format, limit});
}

}  // namespace shoal
