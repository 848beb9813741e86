#include "compute/cuda/weight_packer.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "compute/cuda/gemm/nibble_packing.h"
#include "compute/cuda/gemm/tile_scales.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kStageBytes = 16 * kMiB;

// As FP8 if `layout` is, and else as BF16.
void convert(const MatrixSource& source, int64_t row, int64_t column, const MatrixLayout& layout,
             std::byte* out, int64_t index) {
  const int64_t element = row * source.row_stride + column;
  if (layout.is_fp8()) {
    out[index] = source.data[element];
    return;
  }
  const float value =
      format_row(source.format).decode(source.data, element) * source.scale_at(row, column);
  reinterpret_cast<BF16*>(out)[index] = to_bf16(value);
}

// The values that a source has once it is rounded to an integer format.
std::vector<BF16> rounded_values(const MatrixSource& source, WeightFormat format) {
  std::vector<BF16> values(source.rows * source.columns);
  std::array<int8_t, kLargestGroup> codes{};
  for (int64_t row = 0; row < source.rows; ++row) {
    for (int64_t first = 0; first < source.columns; first += group_columns(format)) {
      const float scale = source.read_group(row, first, format, codes.data());
      for (int64_t i = 0; i < std::min(group_columns(format), source.columns - first); ++i) {
        values[row * source.columns + first + i] = to_bf16(static_cast<float>(codes[i]) * scale);
      }
    }
  }
  return values;
}

void convert_line(const MatrixSource& source, int64_t row, const MatrixLayout& layout,
                  std::byte* out) {
  if (layout.is_4_bits()) return pack_nibble_line(source, layout.format, row, out);
  if (has_tile_scales(layout.format)) return pack_tile_row(source, layout, row, out);
  if (has_codes_of(source.format, layout.is_fp8() ? DType::kFp8 : DType::kBF16)) {
    std::memcpy(out, source.data + row * source.row_stride * bits_of(source.format) / 8,
                layout.line_bytes());
    return;
  }
  std::vector<float> values(source.columns);
  source.read_row(row, values.data());
  std::ranges::transform(values, reinterpret_cast<BF16*>(out), to_bf16);
}

DeviceMatrix coded_matrix(const CodedLayout& layout, const std::byte* panels) {
  DeviceMatrix matrix{.coded = std::make_unique<CodedLayout>(layout)};
  matrix.view = {.layout = {layout.panels() * kPanelRows, layout.columns},
                 .values = panels,
                 .coded = matrix.coded.get()};
  return matrix;
}

}  // namespace

std::unique_ptr<Matrix> WeightPacker::pack(const MatrixShape& shape, const MatrixReader& read) {
  check_supported(shape);
  auto result = std::make_unique<PackedMatrix>(shape);
  result->matrix = is_coded(shape) ? allocate(coded_layout(shape), 1) : allocate(layout_of(shape));
  write(*result, read);
  return result;
}

std::unique_ptr<Ffns> WeightPacker::pack(const FfnShape& shape, const FfnReader& read) {
  check_supported(shape);
  auto result = std::make_unique<PackedFfns>(shape);
  if (is_coded(shape)) {
    const auto [gate_up, down] = CodedFfnLayout(shape);
    result->gate_up = allocate(gate_up, shape.count);
    result->down = coded_matrix(down, result->gate_up.view.values);
  } else {
    result->gate_up = allocate(gate_up_layout(shape));
    result->down = allocate(down_layout(shape));
  }
  write(*result, read);
  return result;
}

std::unique_ptr<MlaUp> WeightPacker::pack(const MlaUpShape& shape, const MatrixReader& read) {
  check_supported(shape);
  auto result = std::make_unique<PackedMlaUp>(shape);
  result->expand = allocate(expand_layout(shape));
  result->absorb = allocate(absorb_layout(shape));
  write(*result, read);
  return result;
}

void WeightPacker::write(PackedMatrix& packed, const MatrixReader& read) {
  const MatrixShape& shape = packed.shape();
  DeviceMatrix& matrix = packed.matrix;
  int64_t first_row = 0;
  for (int64_t part = 0; part < std::ssize(shape.part_rows); ++part) {
    if (matrix.coded) {
      write_panels(matrix.arrays[0].get(), matrix.coded->parts[part], shape.columns, read(part));
    } else {
      write_part(matrix, first_row, read(part));
    }
    first_row += shape.part_rows[part];
  }
}

void WeightPacker::write(PackedFfns& packed, const FfnReader& read) {
  const FfnShape& shape = packed.shape();
  for (int64_t index = 0; index < shape.count; ++index) {
    if (const CodedLayout* gate_up = packed.gate_up.coded.get()) {
      const std::array parts{gate_up->parts[0], gate_up->parts[1], packed.down.coded->parts[0]};
      for (const FfnPart part : kFfnParts) {
        write_panels(packed.memory_of(index)[0].data(), parts[static_cast<size_t>(part)],
                     shape.columns_of(part), read(index, part));
      }
      continue;
    }
    write_part(packed.gate_up, 2 * index * shape.width, read(index, FfnPart::kGate));
    write_part(packed.gate_up, (2 * index + 1) * shape.width, read(index, FfnPart::kUp));
    write_part(packed.down, index * shape.hidden, read(index, FfnPart::kDown));
  }
}

void WeightPacker::write(PackedMlaUp& packed, const MatrixReader& read) {
  const MlaUpShape& shape = packed.shape();
  MatrixSource source;
  std::vector<BF16> widened;
  if (shape.transposed_keys || is_blocked(shape.format)) {
    const std::vector<float> values = mla_up_values(shape, read);
    widened.resize(values.size());
    std::ranges::transform(values, widened.begin(), to_bf16);
  } else {
    source = read(0);
    if (is_integer(shape.format)) widened = rounded_values(source, shape.format);
  }
  if (!widened.empty()) {
    source = {reinterpret_cast<const std::byte*>(widened.data()), WeightFormat::kBF16,
              expand_layout(shape).rows, shape.latent, shape.latent};
  }
  write_part(packed.expand, 0, source);
  write_transposed_keys(packed.absorb, shape, source);
}

DeviceMatrix WeightPacker::allocate(const MatrixLayout& layout) {
  DeviceMatrix matrix;
  std::ranges::transform(layout.array_bytes(layout.rows), matrix.arrays.begin(),
                         [&](int64_t bytes) { return device_.allocate(bytes); });
  const auto& [values, scales, factors] = matrix.arrays;
  matrix.view = {layout, values.get(), scales.get(), reinterpret_cast<float*>(factors.get())};
  return matrix;
}

DeviceMatrix WeightPacker::allocate(const CodedLayout& layout, int64_t count) {
  Buffer panels = device_.allocate(count * layout.bytes);
  DeviceMatrix matrix = coded_matrix(layout, panels.get());
  matrix.arrays[0] = std::move(panels);
  return matrix;
}

void WeightPacker::write_panels(std::byte* matrix, const CodedPart& part, int64_t columns,
                                const MatrixSource& source) {
  SHOAL_CHECK(source.rows == part.rows && source.columns == columns,
              "a {} x {} part comes for one of {} x {}", source.rows, source.columns, part.rows,
              columns);
  write_rows(matrix + part.offset, part.panels(), part.panel_bytes,
             [&](int64_t panel, std::byte* out) { pack_panel(source, part, panel, out); });
}

void WeightPacker::write_part(DeviceMatrix& matrix, int64_t first_row, const MatrixSource& source) {
  const MatrixLayout& layout = matrix.view.layout;
  SHOAL_CHECK(source.columns == layout.columns && first_row + source.rows <= layout.rows &&
                  (can_pack(layout.format, source.format) || !has_scales(layout.format)),
              "a {} x {} {} part starts at row {} of a {} x {} matrix", source.rows, source.columns,
              format_name(source.format), first_row, layout.rows, layout.columns);
  const auto write_array = [&](size_t array, int64_t rows_each, const RowWriter& write_one) {
    const int64_t bytes = layout.array_bytes(rows_each)[array];
    if (bytes == 0) return;
    write_rows(matrix.arrays[array].get() + layout.array_bytes(first_row)[array],
               ceil_div(source.rows, rows_each), bytes, write_one);
  };
  write_array(0, layout.line_rows(),
              [&](int64_t line, std::byte* out) { convert_line(source, line, layout, out); });
  write_array(1, layout.scale_rows, [&](int64_t index, std::byte* out) {
    if (layout.is_4_bits()) return pack_nibble_scales(source, layout.format, index, out);
    for (int64_t block = 0; block < layout.column_blocks(); ++block) {
      reinterpret_cast<float*>(out)[block] =
          layout.is_block_fp8()
              ? block_scale(source, layout, index * layout.scale_rows, block * kFp8Block)
              : 1;
    }
  });
  write_array(2, layout.factor_rows(), [&](int64_t index, std::byte* out) {
    *reinterpret_cast<float*>(out) = layout.is_fp8() ? source.group_scale(index, 0) : source.factor;
  });
}

// If it stays FP8, a head's W_UK is one row of scale blocks, so its transpose is one column of
// them.
void WeightPacker::write_transposed_keys(DeviceMatrix& matrix, const MlaUpShape& shape,
                                         const MatrixSource& source) {
  static_assert(kMlaNope == kFp8Block && kMlaValue == kFp8Block);
  const MatrixLayout& layout = matrix.view.layout;
  write_rows(matrix.arrays[0].get(), layout.rows, layout.line_bytes(),
             [&](int64_t row, std::byte* out) {
               const int64_t first_key_row = row / kMlaLatent * (shape.nope + shape.value);
               for (int64_t i = 0; i < shape.nope; ++i) {
                 convert(source, first_key_row + i, row % kMlaLatent, layout, out, i);
               }
             });
  if (!layout.is_fp8()) return;

  constexpr int64_t kHeadBytes = 4 * (kMlaLatent / kFp8Block);
  write_rows(matrix.arrays[1].get(), layout.rows / kMlaLatent, kHeadBytes,
             [&](int64_t head, std::byte* out) {
               std::memcpy(out, source.scales + 2 * head * source.scale_stride, kHeadBytes);
             });
}

void WeightPacker::write_rows(std::byte* to, int64_t rows, int64_t row_bytes,
                              const RowWriter& write_row) {
  SHOAL_CHECK(row_bytes <= kStageBytes, "a row has {} bytes", row_bytes);
  const int64_t rows_per_stage = kStageBytes / row_bytes;
  for (int64_t first = 0; first < rows; first += rows_per_stage) {
    std::swap(stages_[0], stages_[1]);
    Stage& stage = stages_[0];
    if (stage.memory == nullptr) {
      stage = {device_.allocate_staging(kStageBytes), device_.make_fence()};
    } else {
      stage.copied->wait();
    }
    const int64_t count = std::min(rows_per_stage, rows - first);
    for (int64_t i = 0; i < count; ++i) write_row(first + i, stage.memory.get() + i * row_bytes);
    device_.upload(to + first * row_bytes, stage.memory.get(), count * row_bytes);
    stage.copied->record();
  }
}

}  // namespace shoal::cuda
