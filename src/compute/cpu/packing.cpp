#include "compute/cpu/packing.h"

#include <array>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace shoal::cpu {
namespace {

// The rows of a source from `first_row`, or their transpose.
struct Slice {
  const MatrixSource& source;
  int64_t first_row = 0;
  bool transposed = false;

  int64_t index(int64_t row, int64_t column) const {
    if (transposed) std::swap(row, column);
    return (first_row + row) * source.row_stride + column;
  }

  float scale(int64_t row, int64_t column) const {
    if (transposed) std::swap(row, column);
    return source.scale_at(first_row + row, column);
  }
};

PanelLayout layout_of(const Kernels& kernels, const PanelMatrix& matrix) {
  return {kernels.strip_rows, matrix.columns, !exceeds_bf16(matrix.format)};
}

// Sets each element of a panel to `element(row, column)`, a block at a time to stay in L1.
template <class Weight, class Element>
void fill_panel(const Kernels& kernels, const PanelMatrix& matrix, int64_t panel,
                const Element& element) {
  const PanelLayout layout = layout_of(kernels, matrix);
  const int64_t odd = layout.column_offset(1);
  for (int64_t first = 0; first < layout.columns; first += kBlockColumns) {
    const int64_t end = std::min(first + kBlockColumns, layout.columns);
    for (int64_t row = 0; row < matrix.rows_in(panel); ++row) {
      Weight* out = reinterpret_cast<Weight*>(matrix.panel_data(panel)) + layout.row_offset(row);
      for (int64_t column = first; column < end; column += 2) {
        Weight* pair = out + layout.column_offset(column);
        pair[0] = element(panel * kPanelRows + row, column);
        if (column + 1 < end) pair[odd] = element(panel * kPanelRows + row, column + 1);
      }
    }
  }
}

void pack_fp8_panel(const Kernels& kernels, const Slice& slice, const PanelMatrix& matrix,
                    int64_t panel) {
  const auto* codes = reinterpret_cast<const Fp8*>(slice.source.data);
  fill_panel<Fp8>(kernels, matrix, panel,
                  [&](int64_t row, int64_t column) { return codes[slice.index(row, column)]; });
  float* scales = matrix.panel_scales(panel);
  const int64_t count = panel_scale_count(matrix.columns, matrix.format);
  const GroupShape block =
      has_row_scales(matrix.format) ? GroupShape{} : block_shape(matrix.format);
  const int64_t down = kPanelRows / block.rows;
  for (int64_t i = 0; i < count; ++i) {
    if (const int64_t row = i % down * block.rows; row < matrix.rows_in(panel))
      scales[i] = slice.scale(panel * kPanelRows + row, i / down * block.columns);
  }
  // The GEMM decodes FP8's two NaNs as numbers, so the scales carry the fault.
  for (const int nan : {0x7F, 0xFF}) {
    if (std::memchr(matrix.panel_data(panel), nan, panel_elements(matrix.columns)) != nullptr) {
      std::fill_n(scales, count, std::numeric_limits<float>::quiet_NaN());
    }
  }
}

// A panel's true values, as rows of FP32.
MatrixSource read_panel(const Slice& slice, const PanelMatrix& matrix, int64_t panel,
                        std::vector<float>& values) {
  const int64_t first = panel * kPanelRows;
  const int64_t rows = matrix.rows_in(panel);
  values.resize(rows * matrix.columns);
  if (slice.transposed) {
    std::array<float, kPanelRows> run{};
    for (int64_t column = 0; column < matrix.columns; ++column) {
      slice.source.read(slice.first_row + column, first, rows, run.data());
      for (int64_t row = 0; row < rows; ++row) values[row * matrix.columns + column] = run[row];
    }
  } else {
    for (int64_t row = 0; row < rows; ++row)
      slice.source.read_row(slice.first_row + first + row, &values[row * matrix.columns]);
  }
  return {reinterpret_cast<const std::byte*>(values.data()), WeightFormat::kF32, rows,
          matrix.columns, matrix.columns};
}

template <class Weight>
void pack_float_panel(const Kernels& kernels, const MatrixSource& source, int64_t first_row,
                      const PanelMatrix& matrix, int64_t panel) {
  const std::byte* codes = source.data;
  const int64_t stride = source.row_stride;
  const int64_t start = (first_row - panel * kPanelRows) * stride;
  if (source.format != matrix.format) {
    return fill_panel<Weight>(kernels, matrix, panel, [=](int64_t row, int64_t column) {
      const float value = decode_float<float>(codes, start + row * stride + column);
      if constexpr (std::is_same_v<Weight, BF16>)
        return to_bf16(value);
      else if constexpr (std::is_same_v<Weight, F16>)
        return to_f16(value);
      else
        return value;
    });
  }
  if constexpr (std::is_same_v<Weight, BF16>) {
    std::array<const BF16*, kPanelRows> rows{};
    for (int64_t row = 0; row < matrix.rows_in(panel); ++row)
      rows[row] = reinterpret_cast<const BF16*>(source.at(first_row + row, 0));
    kernels.pack_rows(std::span(rows).first(matrix.rows_in(panel)), matrix.columns,
                      reinterpret_cast<BF16*>(matrix.panel_data(panel)));
  } else {
    fill_panel<Weight>(kernels, matrix, panel, [=](int64_t row, int64_t column) {
      return reinterpret_cast<const Weight*>(codes)[start + row * stride + column];
    });
  }
}

void pack_panel(const Kernels& kernels, const Slice& slice, const PanelMatrix& matrix,
                int64_t panel) {
  const WeightFormat format = matrix.format;
  if (has_fp8_codes(format)) return pack_fp8_panel(kernels, slice, matrix, panel);
  MatrixSource source = slice.source;
  int64_t first_row = slice.first_row + panel * kPanelRows;
  std::vector<float> values;
  if (slice.transposed || (!has_scales(format) && source.format != format)) {
    source = read_panel(slice, matrix, panel, values);
    first_row = 0;
  }
  if (has_factor(format)) *matrix.panel_scales(panel) = source.factor;
  if (has_short_groups(format)) {
    std::fill_n(matrix.panel_data(panel), panel_bytes(matrix.columns, format), std::byte{});
    pack_coded_panel(source, {first_row, matrix.rows_in(panel)}, format, matrix.panel_data(panel));
  } else if (has_codes_of(format, DType::kF32)) {
    pack_float_panel<float>(kernels, source, first_row, matrix, panel);
  } else if (has_codes_of(format, DType::kF16)) {
    pack_float_panel<F16>(kernels, source, first_row, matrix, panel);
  } else {
    pack_float_panel<BF16>(kernels, source, first_row, matrix, panel);
  }
}

// Places a matrix at `next`, and moves `next` past it.
PanelMatrix place(std::byte*& next, int64_t rows, int64_t columns, WeightFormat format) {
  const PanelMatrix matrix{next, rows, columns, format};
  next += matrix_bytes(rows, columns, format);
  return matrix;
}

void check_source(const MatrixSource& source, int64_t rows, int64_t columns, WeightFormat format) {
  SHOAL_CHECK(source.rows == rows && source.columns == columns,
              "a source of {} x {} was given for {} x {}", source.rows, source.columns, rows,
              columns);
  SHOAL_CHECK(can_pack(format, source.format));
}

PanelMatrix pack_whole(Packer& packer, const MatrixSource& source, const PanelMatrix& matrix) {
  check_source(source, matrix.rows, matrix.columns, matrix.format);
  packer.pool.for_each(matrix.panels(), [&](int64_t panel, int /*worker*/) {
    pack_panel(packer.kernels, {source}, matrix, panel);
  });
  return matrix;
}

}  // namespace

void read_packed_row(const Kernels& kernels, const PanelMatrix& matrix, int64_t row, float* out) {
  if (has_short_groups(matrix.format)) {
    return read_coded_row(matrix.panel_data(row / kPanelRows), matrix.format, row % kPanelRows,
                          matrix.columns, out);
  }
  const PanelLayout layout = layout_of(kernels, matrix);
  const int64_t first = layout.row_offset(row);
  with_constant(matrix.format, [&]<WeightFormat Format>() {
    if constexpr (!has_scales(Format)) {
      constexpr auto kDecode = format_row(Format).decode;
      for (int64_t column = 0; column < matrix.columns; ++column)
        out[column] = kDecode(matrix.data, first + layout.column_offset(column));
    }
  });
}

std::unique_ptr<Matrix> Packer::pack(const MatrixShape& shape, const MatrixReader& read,
                                     Buffer memory) {
  auto packed = std::make_unique<PackedMatrix>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);
  for (int64_t part = 0; part < std::ssize(shape.part_rows); ++part) {
    const PanelMatrix matrix =
        place(next, shape.part_rows[part], shape.columns, shape.format_of(part));
    packed->parts.push_back(pack_whole(*this, read(part), matrix));
  }
  return packed;
}

std::unique_ptr<Ffns> Packer::pack(const FfnShape& shape, const FfnReader& read, Buffer memory) {
  auto packed = std::make_unique<PackedFfns>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);
  for (int64_t index = 0; index < shape.count; ++index) {
    const auto pack_part = [&](FfnPart part) {
      return pack_whole(
          *this, read(index, part),
          place(next, shape.rows_of(part), shape.columns_of(part), shape.format_of(part)));
    };
    packed->ffns.push_back(
        {pack_part(FfnPart::kGate), pack_part(FfnPart::kUp), pack_part(FfnPart::kDown)});
  }
  packed->bytes_each = (next - packed->memory.get()) / shape.count;
  return packed;
}

std::unique_ptr<MlaUp> Packer::pack(const MlaUpShape& shape, const MatrixReader& read,
                                    Buffer memory) {
  auto packed = std::make_unique<PackedMlaUp>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);

  const auto read_part = [&](int64_t part) {
    const MatrixSource source = read(part);
    const MatrixShape stored = shape.stored_parts()[part];
    check_source(source, stored.rows(), stored.columns, stored.format);
    return source;
  };
  // `first` is the first head's.
  const auto pack_heads = [&](int64_t rows, int64_t columns, WeightFormat format, Slice first) {
    std::vector<PanelMatrix> heads(shape.heads);
    for (PanelMatrix& head : heads) head = place(next, rows, columns, format);
    pool.for_each(shape.heads, [&](int64_t head, int /*worker*/) {
      Slice own = first;
      own.first_row += head * (first.source.rows / shape.heads);
      for (int64_t panel = 0; panel < heads[head].panels(); ++panel)
        pack_panel(kernels, own, heads[head], panel);
    });
    return heads;
  };
  const HeadFormats formats = head_formats(shape);
  const bool is_apart = shape.transposed_keys.has_value();
  MatrixSource source = read_part(0);
  packed->values =
      pack_heads(shape.value, shape.latent, formats.values, {source, is_apart ? 0 : shape.nope});
  if (is_apart) source = read_part(1);
  packed->keys = pack_heads(shape.nope, shape.latent, formats.keys, {source, 0, is_apart});
  packed->absorb = pack_heads(shape.latent, shape.nope, formats.absorb, {source, 0, !is_apart});
  return packed;
}

}  // namespace shoal::cpu
