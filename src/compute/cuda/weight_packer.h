#pragma once

#include <array>
#include <functional>
#include <memory>

#include "compute/cuda/packed_weights.h"

namespace shoal::cuda {

// Streams weights to the device in the layouts of ops/cuda_sizing.h. It fills one pinned buffer
// while the other is being copied.
class WeightPacker {
 public:
  explicit WeightPacker(Device& device) : device_(device) {}

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read);
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read);
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read);
  // Over whatever they hold.
  void write(PackedMatrix& packed, const MatrixReader& read);
  void write(PackedFfns& packed, const FfnReader& read);
  void write(PackedMlaUp& packed, const MatrixReader& read);

 private:
  struct Stage {
    Buffer memory;
    std::unique_ptr<Fence> copied;
  };
  using RowWriter = std::function<void(int64_t row, std::byte* out)>;

  DeviceMatrix allocate(const MatrixLayout& layout);
  DeviceMatrix allocate(const CodedLayout& layout, int64_t count);
  void write_panels(std::byte* matrix, const CodedPart& part, int64_t columns,
                    const MatrixSource& source);
  void write_part(DeviceMatrix& matrix, int64_t first_row, const MatrixSource& source);
  void write_transposed_keys(DeviceMatrix& matrix, const MlaUpShape& shape,
                             const MatrixSource& source);
  void write_rows(std::byte* to, int64_t rows, int64_t row_bytes, const RowWriter& write_row);

  Device& device_;
  std::array<Stage, 2> stages_;
};

}  // namespace shoal::cuda
