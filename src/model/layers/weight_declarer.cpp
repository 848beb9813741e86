#include "model/layers/weight_declarer.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "model/layers/four_bit_mix.h"

namespace shoal {
namespace {

MatrixShape stacked_shape(const std::vector<TensorName>& parts, std::vector<WeightFormat> formats) {
  MatrixShape shape{.columns = parts[0].own_columns.count, .format = formats[0]};
  for (const TensorName& part : parts) shape.part_rows.push_back(part.own_rows.count);
  if (std::ranges::count(formats, shape.format) < std::ssize(formats))
    shape.part_formats = std::move(formats);
  return shape;
}

}  // namespace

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

std::vector<TensorUse> mla_up_parts(const TensorName& whole, const MlaUpShape& shape) {
  if (!shape.transposed_keys) return {{whole, shape.format}};
  const int64_t head_rows = shape.nope + shape.value;
  const auto part = [&](const char* ending, int64_t rows, int64_t columns) {
    return TensorName{std::string(whole.name).insert(whole.name.rfind('.'), ending),
                      whole.rows / head_rows * rows,
                      columns,
                      {whole.own_rows.first / head_rows * rows, shape.heads * rows}};
  };
  return {{part(kValuesPart, shape.value, shape.latent), shape.format},
          {part(kKeysPart, shape.latent, shape.nope), shape.transposed_keys}};
}

WeightDeclarer::WeightDeclarer(const ModelConfig& model, const Layout& layout, int64_t layer,
                               WeightSupplier& supplier)
    : model_(model),
      layout_(layout),
      layer_(layer),
      prefix_(model.layer_module(layer) + "."),
      supplier_(supplier) {}

WeightDeclarer WeightDeclarer::within(const std::string& module) const {
  WeightDeclarer inner = *this;
  inner.prefix_ = module + ".";
  return inner;
}

int64_t WeightDeclarer::attention_input() const {
  const bool joins = layer_ == model_.layer_count() && model_.draft_model &&
                     model_.draft_model->method == DraftMethod::kEagle3;
  return (joins ? 2 : 1) * model_.hidden;
}

// With fewer ways than the attention group has ranks, neighbours hold the same part.
Range WeightDeclarer::attention_share(int64_t size, int64_t ways) const {
  return {layout_.attention_rank() * ways / layout_.attention_tp * (size / ways), size / ways};
}

TensorName WeightDeclarer::share_of(const Projection& part, const char* suffix,
                                    int64_t columns) const {
  Range own = attention_share(part.rows, part.row_ways);
  own.first += part.first_row;
  return {prefix_ + part.module + suffix, part.module_rows, columns, own};
}

Vector WeightDeclarer::vector(const std::string& tensor, int64_t size) const {
  return vector_share(tensor, size, 1);
}

std::vector<float> WeightDeclarer::host_vector(const std::string& tensor, int64_t size) const {
  std::vector<float> kept;
  supplier_.vector({share_of({tensor, size}, "", 0)}, size,
                   [&](std::vector<float>& values) { kept = values; });
  return kept;
}

Vector WeightDeclarer::gain(const std::string& module, int64_t size) const {
  return supplier_.vector({share_of({module, size}, ".weight", 0)}, size,
                          [&](std::vector<float>& values) {
                            if (!model_.gains_add_one) return;
                            for (float& value : values) value += 1;
                          });
}

Vector WeightDeclarer::constant(const std::vector<float>& values) const {
  return supplier_.vector({}, std::ssize(values), [&](std::vector<float>& out) { out = values; });
}

View<const int32_t, 1> WeightDeclarer::constant_ids(const std::vector<int32_t>& ids) const {
  return supplier_.ids({}, std::ssize(ids),
                       [&](std::vector<float>& out) { out.assign(ids.begin(), ids.end()); });
}

NgramTable WeightDeclarer::table(const std::string& module, const NgramSpec& spec) const {
  TensorName name = share_of({module, spec.rows}, ".weight", spec.width);
  name.role = TensorRole::kTable;
  return supplier_.table(name, model_.vocab);
}

Vector WeightDeclarer::vector_share(const std::string& tensor, int64_t size, int64_t ways,
                                    bool may_be_longer) const {
  TensorName name = share_of({tensor, size, ways}, "", 0);
  name.may_be_longer = may_be_longer;
  return supplier_.vector({name}, size / ways, {});
}

View<const float, 2> WeightDeclarer::floats(const std::string& tensor, int64_t rows,
                                            int64_t columns) const {
  return {supplier_.vector({{prefix_ + tensor, rows, columns}}, rows * columns, {}).data,
          {rows, columns}};
}

View<const int32_t, 2> WeightDeclarer::ids(const std::string& tensor, int64_t rows, int64_t columns,
                                           int64_t limit) const {
  const TensorName name{
      .name = prefix_ + tensor, .rows = rows, .columns = columns, .id_limit = limit};
  return {supplier_.ids(name, rows * columns, {}).data, {rows, columns}};
}

View<const int32_t, 1> WeightDeclarer::places(const std::string& tensor, int64_t count) const {
  const std::string name = prefix_ + tensor;
  const int64_t vocab = model_.vocab;
  const auto invert = [&](std::vector<float>& values) {
    const std::vector<float> offsets = std::exchange(values, std::vector<float>(vocab, -1));
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = i + static_cast<int64_t>(offsets[i]);
      if (token >= vocab) {
        throw invalid(
            fmt::format("the checkpoint's {} leads to token {}, of {}", name, token, vocab),
            "use a draft model that was trained for this model");
      }
      values[token] = static_cast<float>(i);
    }
  };
  return supplier_.ids(TensorName{.name = name, .rows = count, .id_limit = vocab}, vocab, invert);
}

Vector WeightDeclarer::biases(const std::vector<Projection>& parts) const {
  std::vector<TensorName> names;
  int64_t size = 0;
  for (const Projection& part : parts)
    size += names.emplace_back(share_of(part, ".bias", 0)).own_rows.count;
  return supplier_.vector(names, size, {});
}

View<const float, 2> WeightDeclarer::convolution(const std::vector<Projection>& parts,
                                                 int64_t taps) const {
  std::vector<TensorName> names;
  int64_t channels = 0;
  for (const Projection& part : parts)
    channels += names.emplace_back(share_of(part, ".weight", taps)).own_rows.count;
  const auto transpose = [&](std::vector<float>& values) {
    const std::vector<float> stored = values;
    for (int64_t i = 0; i < taps * channels; ++i)
      values[i % taps * channels + i / taps] = stored[i];
  };
  return {supplier_.vector(names, taps * channels, transpose).data, {taps, channels}};
}

std::vector<WeightFormat> WeightDeclarer::mixed(const std::vector<TensorName>& parts,
                                                std::vector<WeightFormat> formats) const {
  const Quantization& quantization = model_.quantization;
  const auto is_rounded = [&](WeightFormat format) {
    return bits_of(format) == 4 && quantization.at_load == format && is_integer(format);
  };
  // Parts that are packed with a checkpoint's own INT4 take that format.
  const auto is_stored_so = [&](const TensorName& part) {
    return part.role != TensorRole::kEmbedding &&
           is_rounded(quantization.stored_format(part.name.substr(0, part.name.rfind('.'))));
  };
  if (std::ranges::none_of(formats, is_rounded) || std::ranges::any_of(parts, is_stored_so))
    return formats;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (is_rounded(formats[i])) formats[i] = four_bit_format(model_, layer_, parts[i]);
  }
  return formats;
}

std::unique_ptr<Matrix> WeightDeclarer::declare(const std::vector<TensorName>& parts,
                                                std::vector<WeightFormat> formats) const {
  return supplier_.matrix(parts, stacked_shape(parts, mixed(parts, std::move(formats))));
}

std::unique_ptr<Matrix> WeightDeclarer::stacked(const std::vector<Projection>& parts,
                                                int64_t columns,
                                                std::vector<WeightFormat> formats) const {
  std::vector<TensorName> names;
  names.reserve(parts.size());
  for (const Projection& part : parts) names.push_back(share_of(part, ".weight", columns));
  return declare(names, std::move(formats));
}

std::unique_ptr<Matrix> WeightDeclarer::matrix(const std::vector<Projection>& parts,
                                               int64_t columns) const {
  std::vector<std::string> modules;
  modules.reserve(parts.size());
  for (const Projection& part : parts) modules.push_back(prefix_ + part.module);
  return stacked(parts, columns, model_.quantization.formats_of(modules));
}

std::vector<std::unique_ptr<Matrix>> WeightDeclarer::grouped(const Projection& whole,
                                                             int64_t columns,
                                                             int64_t groups) const {
  const std::string module = prefix_ + whole.module;
  const int64_t rows = whole.rows / groups;
  const Range own = attention_share(groups, layout_.head_ways());
  std::vector<std::unique_ptr<Matrix>> matrices;
  for (int64_t group = own.first; own.holds(group); ++group) {
    matrices.push_back(declare({{module + ".weight", whole.rows, columns, {group * rows, rows}}},
                               {model_.quantization.format_of({module})}));
  }
  return matrices;
}

std::unique_ptr<Matrix> WeightDeclarer::attention_output(const std::string& module, int64_t columns,
                                                         int64_t ways) const {
  const int64_t rows = model_.hidden;
  const Range own = attention_share(columns, ways);
  return declare(
      {{prefix_ + module + ".weight", rows, columns, {0, rows}, own, TensorRole::kOutput}},
      {model_.quantization.format_of({prefix_ + module})});
}

std::unique_ptr<Matrix> WeightDeclarer::into_fp32(const std::string& module, int64_t rows,
                                                  int64_t columns) const {
  return stacked({{module, rows}}, columns,
                 {model_.quantization.format_for_fp32(prefix_ + module)});
}

std::unique_ptr<Matrix> WeightDeclarer::unquantized(const std::vector<Projection>& parts,
                                                    int64_t columns) const {
  std::vector<WeightFormat> formats;
  formats.reserve(parts.size());
  for (const Projection& part : parts)
    formats.push_back(model_.quantization.plain_format(prefix_ + part.module));
  return stacked(parts, columns, std::move(formats));
}

std::unique_ptr<Matrix> WeightDeclarer::embedding(const std::string& module, int64_t width) const {
  TensorName name = share_of({module, model_.vocab}, ".weight", width);
  name.role = TensorRole::kEmbedding;
  const WeightFormat stored = model_.quantization.plain_format(prefix_ + module);
  const WeightFormat rounded = model_.quantization.at_load.value_or(stored);
  const bool has_4_bits =
      bits_of(rounded) == 4 && !has_scales(stored) && module == model_.names.embedding;
  return declare({name}, {has_4_bits ? rounded : stored});
}

std::unique_ptr<Matrix> WeightDeclarer::head(const std::string& module, TensorRole role,
                                             WeightFormat format) const {
  const int64_t vocab = model_.vocab;
  const int64_t rows = head_rows(vocab, layout_.head_tp);
  const Range own{first_of_part(layout_.rank % layout_.head_tp, rows, vocab), rows};
  return declare(
      {{prefix_ + module + ".weight", vocab, model_.hidden, own, {0, model_.hidden}, role}},
      {format});
}

std::unique_ptr<MlaUp> WeightDeclarer::mla_up(const std::string& module,
                                              const MlaUpShape& whole) const {
  const std::string at = prefix_ + module;
  MlaUpShape shape = whole;
  shape.heads /= layout_.head_ways();
  const Quantization& quantization = model_.quantization;
  // It is small, and is read in two directions, so it is never rounded to 4 bits.
  const auto format_of = [&](const std::string& part) {
    const WeightFormat format = quantization.format_of({part});
    const bool rounded = format != quantization.stored_format(part);
    return rounded && is_integer(format) ? WeightFormat::kInt8 : format;
  };
  const bool is_split = quantization.gguf && !quantization.gguf->by_name.contains(at + ".weight");
  shape.format = format_of(is_split ? at + kValuesPart : at);
  if (is_split) shape.transposed_keys = format_of(at + kKeysPart);
  const int64_t rows = whole.heads * (whole.nope + whole.value);
  return supplier_.mla_up(
      {at + ".weight", rows, whole.latent, attention_share(rows, layout_.head_ways())}, shape);
}

std::unique_ptr<Ffns> WeightDeclarer::ffn(const std::string& module, int64_t width,
                                          int64_t ways) const {
  return ffns({prefix_ + module, model_.names.ffn_parts, model_.hidden, width}, ways);
}

std::unique_ptr<Ffns> WeightDeclarer::experts(const std::vector<int32_t>& experts, int64_t hidden,
                                              int64_t width, int64_t ways) const {
  const TensorNames& names = model_.names;
  const auto& parts = names.moe.expert_parts ? *names.moe.expert_parts : names.ffn_parts;
  return ffns({prefix_ + names.moe.experts, parts, hidden, width, {}, experts, layer_}, ways);
}

std::unique_ptr<Ffns> WeightDeclarer::ffns(FfnName name, int64_t ways) const {
  const TensorNames::FfnParts& parts = name.parts;
  name.own_width = {layout_.rank % ways * (name.width / ways), name.width / ways};
  const std::string first = name.module + (name.experts.empty() ? "." : ".0.");
  FfnName any = name;  // All experts have the formats of the first.
  if (!any.experts.empty()) any.experts = {0};
  const std::vector tensors{any.tensor(0, FfnPart::kGate), any.tensor(0, FfnPart::kUp),
                            any.tensor(0, FfnPart::kDown)};
  const std::vector<WeightFormat> formats = mixed(
      tensors,
      model_.quantization.formats_of({first + parts.gate, first + parts.up, first + parts.down}));
  FfnShape shape{std::max<int64_t>(std::ssize(name.experts), 1), name.hidden, name.own_width.count,
                 formats[0], model_.glu};
  if (formats[1] != shape.format) shape.up_format = formats[1];
  if (formats[2] != shape.format) shape.down_format = formats[2];
  return supplier_.ffns(name, shape);
}

}  // namespace shoal
