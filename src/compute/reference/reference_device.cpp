#include "compute/reference/reference_device.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/error.h"
#include "compute/host/host_device.h"
#include "compute/reference/reference_ops.h"
#include "compute/reference/reference_sizing.h"

namespace shoal {
namespace reference {
namespace {

// Integer weights are held as the values that their codes stand for.
void read_row(const MatrixSource& source, int64_t row, WeightFormat format, float* out) {
  if (!is_integer(format)) return source.read_row(row, out);
  std::array<int8_t, kLargestGroup> codes{};
  for (int64_t first = 0; first < source.columns; first += group_columns(format)) {
    const float scale = source.read_group(row, first, format, codes.data());
    for (int64_t i = 0; i < std::min(group_columns(format), source.columns - first); ++i) {
      out[first + i] = static_cast<float>(codes[i]) * scale;
    }
  }
}

class ReferenceDevice final : public HostDevice {
 public:
  std::string description() const override { return "reference, scalar FP32"; }
  const Sizing& sizing() const override { return sizing_; }
  Ops& ops() override { return ops_; }
  void reserve(const Workload& /*workload*/) override {}

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    auto matrix = std::make_unique<StackedMatrix>(shape);
    matrix->parts.resize(shape.part_rows.size());
    repack(*matrix, read);
    return matrix;
  }

  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    auto packed = std::make_unique<PlainFfns>(shape);
    packed->ffns.resize(shape.count);
    repack(*packed, read);
    return packed;
  }

  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read) override {
    auto packed = std::make_unique<PlainMlaUp>(shape);
    repack(*packed, read);
    return packed;
  }

  void repack(Matrix& packed, const MatrixReader& read) override {
    std::vector<PlainMatrix>& parts = static_cast<StackedMatrix&>(packed).parts;
    for (int64_t part = 0; part < std::ssize(parts); ++part)
      copy(read(part), packed.shape().format_of(part), parts[part]);
  }

  void repack(Ffns& packed, const FfnReader& read) override {
    for (int64_t index = 0; index < packed.shape().count; ++index) {
      auto& [gate, up, down] = static_cast<PlainFfns&>(packed).ffns[index];
      for (const FfnPart part : kFfnParts) {
        copy(read(index, part), packed.shape().format_of(part),
             *std::array{&gate, &up, &down}[static_cast<size_t>(part)]);
      }
    }
  }

  void repack(MlaUp& packed, const MatrixReader& read) override {
    const MlaUpShape& shape = packed.shape();
    PlainMatrix& matrix = static_cast<PlainMlaUp&>(packed).matrix;
    if (!shape.transposed_keys) return copy(read(0), shape.format, matrix);
    const std::vector<float> values = mla_up_values(shape, read);
    copy({reinterpret_cast<const std::byte*>(values.data()), WeightFormat::kF32,
          std::ssize(values) / shape.latent, shape.latent, shape.latent},
         WeightFormat::kF32, matrix);
  }

 private:
  // It gives `into` memory, if that has none.
  void copy(const MatrixSource& source, WeightFormat format, PlainMatrix& into) {
    SHOAL_CHECK(can_pack(format, source.format), "{} weights were given for {}",
                format_name(source.format), format_name(format));
    const int64_t rows = source.rows;
    const int64_t columns = source.columns;
    into.bytes = ReferenceSizing::matrix_bytes(rows, columns, format);
    if (into.memory == nullptr) into.memory = allocate(into.bytes);
    std::byte* memory = into.memory.get();
    if (!keeps_stored_codes(format)) {
      into.values = {memory, WeightFormat::kF32, rows, columns, columns};
      for (int64_t row = 0; row < rows; ++row)
        read_row(source, row, format, reinterpret_cast<float*>(memory) + row * columns);
      return;
    }
    const int64_t row_bytes = source_bytes(columns, format);
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(source.at(row, 0), row_bytes, memory + row * row_bytes);
    if (is_blocked(format)) {
      into.values = {memory, format, rows, columns, round_up(columns, block_of(format).columns)};
      return;
    }
    const GroupShape& group = format_row(format).group;
    auto* scales = reinterpret_cast<float*>(memory + round_up(rows * row_bytes, 4));
    into.values = {memory,
                   format,
                   rows,
                   columns,
                   row_bytes * 8 / bits_of(format),
                   scales,
                   ceil_div(columns, group.columns)};
    for (int64_t row = 0; row < rows; row += group.rows) {
      for (int64_t column = 0; column < columns; column += group.columns)
        *scales++ = source.scale_at(row, column);
    }
  }

  ReferenceSizing sizing_;
  ReferenceOps ops_;
};

}  // namespace
}  // namespace reference

std::unique_ptr<Device> make_reference_device() {
  return std::make_unique<reference::ReferenceDevice>();
}

}  // namespace shoal
