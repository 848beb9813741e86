#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "compute/ops/view.h"
#include "model/checkpoint/tensor_source.h"
#include "model/parallel/layout.h"

namespace shoal {

using Vector = View<const float, 1>;
using Adjust = std::function<void(std::vector<float>&)>;

// The FFN at `module`, or one at `module`.N for each of this rank's expert slots.
struct FfnName {
  std::string module;
  const TensorNames::FfnParts& parts;
  int64_t hidden = 0;
  int64_t width = 0;
  Range own_width;
  std::vector<int32_t> experts;  // In each slot. Empty for a single FFN.
  int64_t layer = 0;

  TensorName tensor(int64_t index, FfnPart part) const;
};

// The tensors of shape.stored_parts().
std::vector<TensorUse> mla_up_parts(const TensorName& whole, const MlaUpShape& shape);

// Is told of each weight in turn, with the shape of this rank's share. The planner's supplier
// counts bytes and the loader's reads files, so the two cannot disagree.
class WeightSupplier {
 public:
  virtual ~WeightSupplier() = default;
  // The weights that follow serve only to draft.
  virtual void begin_drafter() {}
  // `adjust`, if set, is given the parts' values end to end, and must leave `size` of them.
  virtual Vector vector(const std::vector<TensorName>& parts, int64_t size,
                        const Adjust& adjust) = 0;
  virtual View<const int32_t, 1> ids(const std::optional<TensorName>& name, int64_t size,
                                     const Adjust& adjust) = 0;
  virtual NgramTable table(const TensorName& name, int64_t vocab) = 0;
  virtual std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                         const MatrixShape& shape) = 0;
  virtual std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) = 0;
  virtual std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) = 0;
};

// A module's output rows, and the number of ways that an attention group splits them.
struct Projection {
  std::string module;
  int64_t rows = 0;
  int64_t row_ways = 1;
  // If they are only some of the module's: where they start, and how many it has.
  int64_t first_row = 0;
  int64_t module_rows = rows;
};

// Works out the names, formats and this rank's shares of one layer's weights, and gets them from a
// supplier. Modules are named from within the layer.
class WeightDeclarer {
 public:
  WeightDeclarer(const ModelConfig& model, const Layout& layout, int64_t layer,
                 WeightSupplier& supplier);
  // For weights that are in no layer.
  WeightDeclarer(const ModelConfig& model, const Layout& layout, WeightSupplier& supplier)
      : model_(model), layout_(layout), layer_(-1), supplier_(supplier) {}
  // The same, but it names modules from within this one.
  WeightDeclarer within(const std::string& module) const;

  const ModelConfig& model() const { return model_; }
  const Layout& layout() const { return layout_; }
  int64_t layer() const { return layer_; }
  // The width of what the layer's attention reads. EAGLE3's has an embedding before each state.
  int64_t attention_input() const;

  Vector vector(const std::string& tensor, int64_t size) const;
  // Empty if the supplier reads no values.
  std::vector<float> host_vector(const std::string& tensor, int64_t size) const;
  Vector gain(const std::string& module, int64_t size) const;
  Vector constant(const std::vector<float>& values) const;
  Vector constant(float value, int64_t size) const { return constant(std::vector(size, value)); }
  // This rank's share of a tensor whose values the attention group splits `ways` ways.
  Vector vector_share(const std::string& tensor, int64_t size, int64_t ways,
                      bool may_be_longer = false) const;
  Vector gain_share(const Projection& norm) const {
    return vector_share(norm.module + ".weight", norm.rows, norm.row_ways);
  }
  View<const float, 2> floats(const std::string& tensor, int64_t rows, int64_t columns) const;
  // Each must be below `limit`.
  View<const int32_t, 2> ids(const std::string& tensor, int64_t rows, int64_t columns,
                             int64_t limit) const;
  // From a tensor that says how far past each of `count` places its token is. See WidenLogits.
  View<const int32_t, 1> places(const std::string& tensor, int64_t count) const;
  View<const int32_t, 1> constant_ids(const std::vector<int32_t>& ids) const;
  NgramTable table(const std::string& module, const NgramSpec& spec) const;
  Vector biases(const std::vector<Projection>& parts) const;
  // [taps, channels], from modules that hold [channels, taps].
  View<const float, 2> convolution(const std::vector<Projection>& parts, int64_t taps) const;
  // The parts are stacked, for one GEMM.
  std::unique_ptr<Matrix> matrix(const std::vector<Projection>& parts, int64_t columns) const;
  // A module of `groups` matrices, which the attention group shares out whole. Gives this rank's.
  std::vector<std::unique_ptr<Matrix>> grouped(const Projection& whole, int64_t columns,
                                               int64_t groups) const;
  // Back to the hidden size, from columns that the attention group splits `ways` ways.
  std::unique_ptr<Matrix> attention_output(const std::string& module, int64_t columns,
                                           int64_t ways) const;
  std::unique_ptr<Matrix> into_fp32(const std::string& module, int64_t rows, int64_t columns) const;
  std::unique_ptr<Matrix> unquantized(const std::vector<Projection>& parts, int64_t columns) const;
  // A row for each token. Every rank has them all.
  std::unique_ptr<Matrix> embedding(const std::string& module, int64_t width) const;
  // This rank's share of the rows for each token, to make logits with.
  std::unique_ptr<Matrix> head(const std::string& module, TensorRole role,
                               WeightFormat format) const;
  // `whole` has every rank's heads, and no format.
  std::unique_ptr<MlaUp> mla_up(const std::string& module, const MlaUpShape& whole) const;
  // The width is split `ways` ways.
  std::unique_ptr<Ffns> ffn(const std::string& module, int64_t width, int64_t ways) const;
  // One FFN for each of these experts, on rows of `hidden` values.
  std::unique_ptr<Ffns> experts(const std::vector<int32_t>& experts, int64_t hidden, int64_t width,
                                int64_t ways) const;

 private:
  Range attention_share(int64_t size, int64_t ways) const;
  TensorName share_of(const Projection& part, const char* suffix, int64_t columns) const;
  // Gives the parts that --quantization int4 rounds their own formats.
  std::vector<WeightFormat> mixed(const std::vector<TensorName>& parts,
                                  std::vector<WeightFormat> formats) const;
  std::unique_ptr<Matrix> declare(const std::vector<TensorName>& parts,
                                  std::vector<WeightFormat> formats) const;
  std::unique_ptr<Matrix> stacked(const std::vector<Projection>& parts, int64_t columns,
                                  std::vector<WeightFormat> formats) const;
  std::unique_ptr<Ffns> ffns(FfnName name, int64_t ways) const;

  const ModelConfig& model_;
  const Layout& layout_;
  int64_t layer_;
  std::string prefix_;
  WeightSupplier& supplier_;
};

}  // namespace shoal
