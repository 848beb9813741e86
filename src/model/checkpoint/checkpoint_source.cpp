#include <fmt/ranges.h>

#include <cstring>
#include <map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "compute/ops/fabric.h"
#include "model/checkpoint/finite_check.h"
#include "model/checkpoint/read_ahead.h"
#include "model/checkpoint/safetensors.h"
#include "model/checkpoint/tensor_source.h"

namespace shoal {
namespace {

constexpr const char* kMismatchRemedy = "use the config.json that was published with these weights";

// A tensor of the checkpoint, and the part of it that this rank reads.
struct Piece {
  std::string name;
  StoredTensor tensor;
  FileSlice slice;
};

// A weight's codes, and then its scales if it has any.
struct StoredWeight {
  MatrixSource share;  // But for its pointers.
  std::vector<Piece> pieces;
};

// The blocks that a range touches.
Range blocks_of(Range range, int64_t block) {
  const int64_t first = range.first / block;
  return {first, ceil_div(range.first + range.count, block) - first};
}

Range times(Range range, int64_t factor) { return {range.first * factor, range.count * factor}; }

Piece cut(Piece whole, Range rows, Range row_bytes) {
  const StoredTensor& tensor = whole.tensor;
  const int64_t stride = tensor.bytes / tensor.shape[0];
  SHOAL_CHECK(
      rows.first + rows.count <= tensor.shape[0] && row_bytes.first + row_bytes.count <= stride,
      "a share lies outside {}", whole.name);
  whole.slice = {tensor.file, tensor.offset + rows.first * stride + row_bytes.first, rows.count,
                 row_bytes.count, stride};
  return whole;
}

std::vector<float> floats_of(const Piece& piece, const std::byte* data) {
  std::vector<float> values(piece.slice.bytes() / piece.tensor.element_bytes());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = load_as_float(piece.tensor.type, data, i);
  return values;
}

std::string element_type_of(const StoredTensor& tensor) {
  const int64_t bytes = tensor.integer_bytes;
  return bytes > 0 ? fmt::format("I{}", 8 * bytes) : std::string(name_of(tensor.type));
}

bool holds_plain_floats(const StoredTensor& tensor) {
  return tensor.integer_bytes == 0 && !has_scales(format_with_codes(tensor.type));
}

void expect_type(const Piece& piece, bool holds, std::string_view expected) {
  if (holds) return;
  const StoredTensor& tensor = piece.tensor;
  throw invalid(fmt::format("{}: {} is {}, but config.json's quantization_config says it is {}",
                            tensor.file->path(), piece.name, element_type_of(tensor), expected),
                tensor.integer_bytes == 1 ? "add --quantization w8a8_int8" : kMismatchRemedy);
}

// This rank's rows and columns of a tensor of codes, with no scales yet.
StoredWeight share_of_codes(const Piece& codes, WeightFormat format, const TensorName& name) {
  const int64_t bits = bits_of(format);
  SHOAL_CHECK(name.own_columns.first * bits % 8 == 0, "a byte of {} is cut in two", codes.name);
  const Range row_bytes = blocks_of(times(name.own_columns, bits), 8);
  return {
      {nullptr, format, name.own_rows.count, name.own_columns.count, row_bytes.count * 8 / bits},
      {cut(codes, name.own_rows, row_bytes)}};
}

Readers readers_of(const ReadOptions& options) {
  if (options.node == nullptr) return {options.parallel_reads};
  const int64_t ranks = options.node->ranks();
  return {ceil_div(options.parallel_reads, ranks), options.node->rank(), ranks};
}

class CheckpointSource final : public TensorSource {
 public:
  CheckpointSource(const std::filesystem::path& folder, int64_t group, const ReadOptions& options)
      : files_(folder, options.aliases),
        group_(group),
        options_(options),
        readers_(readers_of(options)) {}

  void begin_reading(const std::vector<TensorUse>& uses) override {
    weights_ = find_all(uses);
    std::vector<ReadAhead::Batch> batches;
    for (const StoredWeight& weight : weights_) {
      ReadAhead::Batch& batch = batches.emplace_back();
      for (const Piece& piece : weight.pieces) batch.push_back(piece.slice);
    }
    meet({});  // Under FUSE, opening a file drops it from the page cache.
    used_ = 0;
    reader_.emplace(std::move(batches), readers_);
  }

  MatrixSource matrix(const TensorName& name, WeightFormat /*format*/) override {
    if (std::exchange(unpaced_values_, unpaced_values_ + name.rows * name.columns) >=
        options_.pace_values) {
      meet({});
      unpaced_values_ = name.rows * name.columns;
    }
    const StoredWeight& weight = next_weight(name);
    const std::vector<const std::byte*> data = reader_->next();
    MatrixSource share = weight.share;
    share.data = data[0];
    if (has_scales(share.format)) {
      scales_ = floats_of(weight.pieces[1], data[1]);
      require_finite(weight.pieces[1].name, scales_);
      share.scales = scales_.data();
    }
    return share;
  }

  std::vector<float> vector(const TensorName& name) override {
    const StoredWeight& weight = next_weight(name);
    return floats_of(weight.pieces[0], reader_->next()[0]);
  }

  void end_reading() override {
    reader_.reset();
    weights_ = std::vector<StoredWeight>();
  }

  // Each of the node's ranks samples a run of the tensors.
  Fingerprint fingerprint(const std::vector<TensorUse>& uses) override {
    std::map<std::string, StoredTensor> tensors;
    for (StoredWeight& weight : find_all(uses)) {
      for (Piece& piece : weight.pieces)
        tensors.emplace(std::move(piece.name), std::move(piece.tensor));
    }
    Fingerprint fingerprint;
    std::vector<StoredTensor> own;
    for (const auto& [name, tensor] : tensors) {
      if (std::ssize(fingerprint.tensors) * readers_.ranks / std::ssize(tensors) == readers_.rank)
        own.push_back(tensor);
      fingerprint.tensors.push_back(name);
    }
    const std::vector<uint32_t> checksums = sampled_checksums(own, readers_.threads);
    std::string all;
    for (const std::string& part : meet({reinterpret_cast<const char*>(checksums.data()),
                                         checksums.size() * sizeof(uint32_t)})) {
      all += part;
    }
    SHOAL_CHECK(all.size() == tensors.size() * sizeof(uint32_t));
    fingerprint.checksums.resize(tensors.size());
    std::memcpy(fingerprint.checksums.data(), all.data(), all.size());
    return fingerprint;
  }

 private:
  std::vector<std::string> meet(std::string mine) const {
    if (readers_.ranks == 1) return {std::move(mine)};
    return options_.node->all_gather(std::move(mine));
  }

  const StoredWeight& next_weight(const TensorName& name) {
    SHOAL_CHECK(used_ < weights_.size() && weights_[used_].pieces[0].name.starts_with(name.name),
                "{} is asked for out of order", name.name);
    return weights_[used_++];
  }

  std::vector<StoredWeight> find_all(const std::vector<TensorUse>& uses) {
    std::vector<std::string> names;
    names.reserve(uses.size());
    for (const TensorUse& use : uses) {
      const TensorCoding* coding = coding_by_name(use);
      names.push_back(use.name.name + (coding != nullptr ? coding->codes_suffix : ""));
    }
    files_.open_files_of(names, readers_.threads);

    std::vector<StoredWeight> weights;
    weights.reserve(uses.size());
    for (const TensorUse& use : uses)
      weights.push_back(use.format ? find_matrix(use) : find_vector(use.name));
    return weights;
  }

  // The coding whose codes have a tensor of another name, if the checkpoint has that tensor.
  const TensorCoding* coding_by_name(const TensorUse& use) const {
    for (const TensorCoding& coding : tensor_codings()) {
      if (use.format && can_pack(*use.format, coding.format) && *coding.codes_suffix != '\0' &&
          files_.has(use.name.name + coding.codes_suffix)) {
        return &coding;
      }
    }
    return nullptr;
  }

  StoredWeight find_vector(const TensorName& name) {
    const Piece values = find_floats(name.name, {name.rows});
    return {{}, {cut(values, {0, name.rows}, {0, values.tensor.element_bytes()})}};
  }

  StoredWeight find_matrix(const TensorUse& use) {
    const TensorName& name = use.name;
    if (const TensorCoding* coding = coding_by_name(use)) return find_coded(name, *coding);
    const Piece values = find(name.name, {name.rows, name.columns});
    const std::string type = element_type_of(values.tensor);
    for (const TensorCoding& coding : tensor_codings()) {
      if (can_pack(*use.format, coding.format) && *coding.codes_suffix == '\0' &&
          type == coding.element_type) {
        return find_coded(name, coding);
      }
    }
    const bool needs_codes = keeps_stored_codes(*use.format);
    expect_type(values, holds_plain_floats(values.tensor) && !needs_codes,
                needs_codes ? format_name(*use.format) : "not quantised");
    return share_of_codes(values, format_with_codes(values.tensor.type), name);
  }

  StoredWeight find_coded(const TensorName& name, const TensorCoding& coding) {
    const Piece codes = find(name.name + coding.codes_suffix,
                             {name.rows, ceil_div(name.columns, coding.codes_per_element)});
    expect_type(codes, element_type_of(codes.tensor) == coding.element_type, coding.element_type);
    StoredWeight weight = share_of_codes(codes, coding.format, name);
    GroupShape& group = weight.share.group;
    if (is_integer(coding.format)) group.columns = group_ > 0 ? group_ : name.columns;

    const Piece scales =
        find_floats(name.name + coding.scales_suffix,
                    {ceil_div(name.rows, group.rows), ceil_div(name.columns, group.columns)});
    SHOAL_CHECK(name.own_rows.first % group.rows == 0 &&
                    (name.own_columns.first % group.columns == 0 || group.columns >= name.columns),
                "the groups of {} are cut at ({}, {})", name.name, name.own_rows.first,
                name.own_columns.first);
    const Range columns = blocks_of(name.own_columns, group.columns);
    weight.pieces.push_back(cut(scales, blocks_of(name.own_rows, group.rows),
                                times(columns, scales.tensor.element_bytes())));
    weight.share.scale_stride = columns.count;
    return weight;
  }

  Piece find(const std::string& name, const std::vector<int64_t>& shape) {
    StoredTensor tensor = files_.tensor(name);
    if (tensor.shape != shape) {
      throw invalid(fmt::format("{}: {} has shape {}, but config.json calls for {}",
                                tensor.file->path(), name, tensor.shape, shape),
                    kMismatchRemedy);
    }
    return {name, std::move(tensor), {}};
  }

  Piece find_floats(const std::string& name, const std::vector<int64_t>& shape) {
    Piece piece = find(name, shape);
    expect_type(piece, holds_plain_floats(piece.tensor), "not quantised");
    return piece;
  }

  Safetensors files_;
  const int64_t group_;
  const ReadOptions options_;
  const Readers readers_;
  std::vector<StoredWeight> weights_;
  size_t used_ = 0;
  int64_t unpaced_values_ = 0;
  std::optional<ReadAhead> reader_;
  std::vector<float> scales_;
};

}  // namespace

std::unique_ptr<TensorSource> checkpoint_source(const std::filesystem::path& folder,
                                                const Quantization& quantization,
                                                const ReadOptions& options) {
  return std::make_unique<CheckpointSource>(folder, quantization.group, options);
}

}  // namespace shoal
