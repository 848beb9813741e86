#include "model/decoder/adapter_sites.h"

#include "base/error.h"
#include "model/checkpoint/peft_names.h"

namespace shoal {

AdapterSite& SiteFinder::add(const void* weight, const TensorName& name) {
  SHOAL_CHECK(name.name.starts_with(prefix_));
  const std::string_view module = std::string_view(name.name).substr(0, name.name.rfind('.'));
  return sites_.emplace_back(weight, layer_, common_spelling(module.substr(prefix_.size())),
                             name.rows, name.columns, name.own_rows, name.own_columns);
}

std::unique_ptr<Matrix> SiteFinder::matrix(const std::vector<TensorName>& parts,
                                           const MatrixShape& shape) {
  std::unique_ptr<Matrix> weight = supplier_.matrix(parts, shape);
  int64_t first_row = 0;
  for (const TensorName& part : parts) {
    add(weight.get(), part).first_row = first_row;
    first_row += part.own_rows.count;
  }
  return weight;
}

std::unique_ptr<Ffns> SiteFinder::ffns(const FfnName& name, const FfnShape& shape) {
  std::unique_ptr<Ffns> weights = supplier_.ffns(name, shape);
  const FfnName unnumbered{name.module, name.parts, name.hidden, name.width, name.own_width};
  for (const FfnPart part : kFfnParts) {
    AdapterSite& site = add(weights.get(), unnumbered.tensor(0, part));
    site.first_row = part == FfnPart::kUp ? shape.width : 0;
    site.part = part;
    site.expert_slots = std::ssize(name.experts);
  }
  return weights;
}

std::unique_ptr<MlaUp> SiteFinder::mla_up(const TensorName& name, const MlaUpShape& shape) {
  std::unique_ptr<MlaUp> weight = supplier_.mla_up(name, shape);
  add(weight.get(), name);
  return weight;
}

}  // namespace shoal
