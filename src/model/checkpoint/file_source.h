#pragma once

#include <span>

#include "model/checkpoint/read_ahead.h"
#include "model/checkpoint/stored_weight.h"
#include "model/checkpoint/tensor_source.h"

namespace shoal {

// Reads weights ahead of their use, in step with the node's other ranks. A format of file says
// where each weight lies, and what its bytes mean.
class FileSource : public TensorSource {
 public:
  explicit FileSource(ReadOptions options);

  void begin_reading(const std::vector<TensorUse>& uses) final;
  MatrixSource matrix(const TensorName& name, WeightFormat format) final;
  std::vector<float> vector(const TensorName& name) final;
  HostTable table(const TensorName& name) final;
  void read_table_over(const TensorName& name, const HostTable& table) final;
  // A derived class calls it before it closes its files, which are being read until then.
  void end_reading() override;
  Fingerprint fingerprint(const std::vector<TensorUse>& uses) final;

 protected:
  using PieceBytes = std::span<const std::byte* const>;

  const Readers& readers() const { return readers_; }

 private:
  virtual std::vector<StoredWeight> find_all(const std::vector<TensorUse>& uses) = 0;
  virtual MatrixSource decode_matrix(const TensorName& name, const StoredWeight& weight,
                                     PieceBytes data, WeightFormat format) = 0;
  virtual std::vector<float> decode_vector(const TensorName& name, const StoredWeight& weight,
                                           const std::byte* data) = 0;

  // Those that can divide work between them.
  Readers sharers() const {
    return options_.node != nullptr ? readers_ : Readers{readers_.threads};
  }
  std::vector<std::string> meet(std::string mine) const;
  const StoredWeight& next_weight(const TensorName& name);

  const ReadOptions options_;
  const Readers readers_;
  std::vector<StoredWeight> weights_;
  size_t used_ = 0;
  int64_t unpaced_values_ = 0;
  std::optional<ReadAhead> reader_;
};

// These rows of a tensor whose first axis counts them, and these bytes of each.
Piece cut(Piece whole, Range rows, Range row_bytes);

// For a Quantization that has GGUF's views.
std::unique_ptr<TensorSource> gguf_source(const std::filesystem::path& file,
                                          const Quantization& quantization,
                                          const ReadOptions& options);

}  // namespace shoal
