#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/range.h"
#include "compute/ops/weights.h"
#include "model/checkpoint/fingerprint.h"
#include "model/checkpoint/quantization.h"

namespace shoal {

class Bootstrap;

// kOutput is a projection that is added to the residual stream, and kTable a HostTable.
enum class TensorRole { kOther, kEmbedding, kHead, kOutput, kTable };

// A tensor as the checkpoint holds it, and this rank's share. A vector has no columns.
struct TensorName {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  Range own_rows{0, rows};
  Range own_columns{0, columns};
  TensorRole role = TensorRole::kOther;
  int64_t id_limit = 0;  // Above 0, it holds integers that must be below this, and not negative.
  bool may_be_longer = false;  // A vector whose values past `rows` are padding.

  int64_t row_values() const { return columns > 0 ? columns : 1; }
};

struct TensorUse {
  TensorName name;
  std::optional<WeightFormat> format;  // Unset for what is read by vector().
  bool only_drafts = false;
};

// The arrays of an NgramTable, in host memory.
struct HostTable {
  std::shared_ptr<std::byte> codes;  // These two start on a page.
  std::shared_ptr<std::byte> scales;
  std::vector<int32_t> classes;        // Perhaps for fewer tokens than the model has.
  std::optional<WeightFormat> format;  // If set, `codes` has rows in it, and there are no scales.
};

// Where weights' values come from. Each call throws an Error that names the file at fault.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Checks every tensor's name, shape and type. Until end_reading(), they must then be asked for in
  // this order.
  virtual void begin_reading(const std::vector<TensorUse>& /*uses*/) {}
  // This rank's rows and columns. They are valid until the next call. For a blocked format, they
  // may still need rounding.
  virtual MatrixSource matrix(const TensorName& name, WeightFormat format) = 0;
  // All of a tensor that is not packed, row after row.
  virtual std::vector<float> vector(const TensorName& name) = 0;
  virtual HostTable table(const TensorName& name) = 0;
  // In place of table(), over what an earlier source gave. A table that is made up stays as it is.
  virtual void read_table_over(const TensorName& /*name*/, const HostTable& /*table*/) {}
  virtual void end_reading() {}

  // Of these tensors and their scales. Empty for weights that are made up.
  virtual Fingerprint fingerprint(const std::vector<TensorUse>& /*uses*/) { return {}; }
};

struct ReadOptions {
  int64_t parallel_reads = 32;  // By all of the node's ranks.
  // The node's ranks, if there are several. They must all make the same calls of their sources.
  Bootstrap* node = nullptr;
  // They wait for each other after tensors with this many values, so that what the first has read
  // is still in the page cache for the last.
  int64_t pace_values = int64_t{1} << 30;
  std::vector<NameAlias> aliases;      // See TensorNames.
  std::vector<int32_t> token_classes;  // For a model with n-gram tables.
  // Without `node`: its place among ranks that read at the same time, but wait for no other.
  int64_t node_rank = 0;
  int64_t node_ranks = 1;
};

// Takes a folder of safetensors, or the GGUF file that `quantization` was read from.
std::unique_ptr<TensorSource> checkpoint_source(const std::filesystem::path& path,
                                                const Quantization& quantization,
                                                const ReadOptions& options = {});

// The tensors that only draft, which come last, are read from `draft`.
std::unique_ptr<TensorSource> with_draft_model(std::unique_ptr<TensorSource> model,
                                               std::unique_ptr<TensorSource> draft);

// Random weights, the same in every run, under which tokens route to varied experts.
std::unique_ptr<TensorSource> dummy_source();

}  // namespace shoal
