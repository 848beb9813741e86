#pragma once

#include "model/checkpoint/tensor_source.h"

namespace shoal {

// Dummy weights whose MTP layer mostly passes its token's embedding on, as the model's layers do.
// So its drafts are often right, and often wrong.
class EchoingWeights final : public TensorSource {
 public:
  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    MatrixSource source = dummy_->matrix(name, format);
    const bool echoes =
        name.name.ends_with("eh_proj.weight") || name.name.ends_with(".e_proj.weight");
    if (!echoes && !name.name.ends_with(".h_proj.weight")) return source;
    std::vector<float> row(name.columns);
    join_.clear();
    for (int64_t r = 0; r < name.rows; ++r) {
      source.read_row(r, row.data());
      row[r] += echoes ? 4 : 0;
      for (const float value : row) join_.push_back(to_bf16(value / 4));
    }
    source.data = reinterpret_cast<const std::byte*>(join_.data());
    source.row_stride = name.columns;
    return source;
  }
  std::vector<float> vector(const TensorName& name) override { return dummy_->vector(name); }
  HostTable table(const TensorName& name) override { return dummy_->table(name); }

 private:
  std::unique_ptr<TensorSource> dummy_ = dummy_source();
  std::vector<BF16> join_;
};

}  // namespace shoal
