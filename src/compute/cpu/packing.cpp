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

// Sets each element of a panel to `element(row, column)`, a block at a time to stay in L1.
template <class Weight, class Element>
void fill_panel(const Kernels& kernels, const PanelMatrix& matrix, int64_t panel,
                const Element& element) {
  const PanelLayout layout{kernels.strip_rows, matrix.columns};
  for (int64_t first = 0; first < layout.columns; first += kBlockColumns) {
    const int64_t end = std::min(first + kBlockColumns, layout.columns);
    for (int64_t row = 0; row < matrix.rows_in(panel); ++row) {
      Weight* out = reinterpret_cast<Weight*>(matrix.panel_data(panel)) + layout.row_offset(row);
      for (int64_t column = first; column < end; column += 2) {
        Weight* pair = out + layout.column_offset(column);
        pair[0] = element(panel * kPanelRows + row, column);
        if (column + 1 < end) pair[1] = element(panel * kPanelRows + row, column + 1);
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

// Adds one row's quads of unsigned codes to a group.
void place_quads(std::span<const uint32_t> quads, WeightFormat format, int64_t row,
                 std::byte* group) {
  const int64_t step_words = step_bytes(format) / kQuadColumns;
  uint32_t* words =
      reinterpret_cast<uint32_t*>(group + kPanelRows * bytes_per_scale(format)) + row % step_words;
  const int shift = row < step_words ? 0 : 4;
  for (int64_t quad = 0; quad < std::ssize(quads); ++quad)
    words[quad * step_words] |= quads[quad] << shift;
}

// Gives each of four 4-bit codes a byte.
constexpr uint32_t spread_nibbles(uint32_t codes) {
  codes = (codes | codes << 8) & 0x00FF00FF;
  return (codes | codes << 4) & 0x0F0F0F0F;
}

template <WeightFormat Format>
void pack_fp4_panel(const MatrixSource& source, const PanelMatrix& matrix, int64_t panel) {
  constexpr int64_t kGroup = group_columns(Format);
  if (has_factor(Format)) *matrix.panel_scales(panel) = source.factor;
  for (int64_t row = 0; row < matrix.rows_in(panel); ++row) {
    const int64_t source_row = panel * kPanelRows + row;
    const std::byte* codes = source.data + source_row * source.row_stride / 2;
    const float* scales = source.scales + source_row * source.scale_stride;
    std::byte* at = matrix.panel_data(panel);
    for (int64_t first = 0; first < matrix.columns; first += kGroup, at += group_bytes(Format)) {
      at[row] = std::byte{scale_byte(Format, scales[first / kGroup])};
      // A code past the last column meets an input of 0.
      std::array<uint16_t, kGroup / kQuadColumns> stored{};
      if (first + kGroup <= matrix.columns) {
        std::memcpy(stored.data(), codes + first / 2, sizeof stored);
      } else {
        std::memcpy(stored.data(), codes + first / 2, ceil_div(matrix.columns - first, 2));
      }
      std::array<uint32_t, kGroup / kQuadColumns> quads{};
      std::ranges::transform(stored, quads.begin(), spread_nibbles);
      place_quads(quads, Format, row, at);
    }
  }
}

void pack_integer_panel(const Slice& slice, const PanelMatrix& matrix, int64_t panel) {
  const WeightFormat format = matrix.format;
  const int64_t group = group_columns(format);
  const int64_t first_row = panel * kPanelRows;
  MatrixSource source = slice.source;
  int64_t source_row = slice.first_row + first_row;
  std::vector<float> turned;
  if (slice.transposed) {
    turned.resize(kPanelRows * matrix.columns);
    std::array<float, kPanelRows> run{};
    for (int64_t column = 0; column < matrix.columns; ++column) {
      source.read(slice.first_row + column, first_row, matrix.rows_in(panel), run.data());
      for (int64_t row = 0; row < kPanelRows; ++row)
        turned[row * matrix.columns + column] = run[row];
    }
    source = {reinterpret_cast<const std::byte*>(turned.data()), WeightFormat::kF32, kPanelRows,
              matrix.columns, matrix.columns};
    source_row = 0;
  }

  const uint32_t bias = bits_of(format) == 4 ? 0x08080808 : 0x80808080;
  const uint32_t mask = bits_of(format) == 4 ? 0x0F0F0F0F : 0xFFFFFFFF;
  for (int64_t row = 0; row < matrix.rows_in(panel); ++row) {
    std::byte* at = matrix.panel_data(panel);
    for (int64_t first = 0; first < matrix.columns; first += group, at += group_bytes(format)) {
      std::array<uint32_t, kLargestGroup / kQuadColumns> quads{};
      auto* scales = reinterpret_cast<BF16*>(at);
      scales[row] = to_bf16(source.read_group(source_row + row, first, format,
                                              reinterpret_cast<int8_t*>(quads.data())));
      for (uint32_t& quad : quads) quad = (quad ^ bias) & mask;
      place_quads(std::span(quads).first(group / kQuadColumns), format, row, at);
    }
  }
}

void pack_panel(const Kernels& kernels, const Slice& slice, const PanelMatrix& matrix,
                int64_t panel) {
  const MatrixSource& source = slice.source;
  if (is_integer(matrix.format)) return pack_integer_panel(slice, matrix, panel);
  if (has_fp8_codes(matrix.format)) return pack_fp8_panel(kernels, slice, matrix, panel);
  if (has_fp4_codes(matrix.format)) {
    return with_constant(matrix.format, [&]<WeightFormat Format>() {
      if constexpr (has_fp4_codes(Format)) pack_fp4_panel<Format>(source, matrix, panel);
    });
  }
  if (!has_codes_of(source.format, DType::kBF16) || slice.transposed) {
    return with_constant(source.format, [&]<WeightFormat Format>() {
      fill_panel<BF16>(kernels, matrix, panel, [&](int64_t row, int64_t column) {
        constexpr auto kDecode = format_row(Format).decode;
        return to_bf16(kDecode(source.data, slice.index(row, column)) * slice.scale(row, column));
      });
    });
  }
  std::array<const BF16*, kPanelRows> rows{};
  for (int64_t row = 0; row < matrix.rows_in(panel); ++row) {
    rows[row] =
        reinterpret_cast<const BF16*>(source.data) + slice.index(panel * kPanelRows + row, 0);
  }
  kernels.pack_rows(std::span(rows).first(matrix.rows_in(panel)), matrix.columns,
                    reinterpret_cast<BF16*>(matrix.panel_data(panel)));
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

std::unique_ptr<Matrix> Packer::pack(const MatrixShape& shape, const MatrixReader& read,
                                     Buffer memory) {
  auto packed = std::make_unique<PackedMatrix>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);
  for (int64_t part = 0; part < std::ssize(shape.part_rows); ++part) {
    const PanelMatrix matrix = place(next, shape.part_rows[part], shape.columns, shape.format);
    packed->parts.push_back(pack_whole(*this, read(part), matrix));
  }
  return packed;
}

std::unique_ptr<Ffns> Packer::pack(const FfnShape& shape, const FfnReader& read, Buffer memory) {
  auto packed = std::make_unique<PackedFfns>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);
  for (int64_t index = 0; index < shape.count; ++index) {
    const auto pack_part = [&](FfnPart part, int64_t rows, int64_t columns) {
      return pack_whole(*this, read(index, part), place(next, rows, columns, shape.format));
    };
    packed->ffns.push_back({.gate = pack_part(FfnPart::kGate, shape.width, shape.hidden),
                            .up = pack_part(FfnPart::kUp, shape.width, shape.hidden),
                            .down = pack_part(FfnPart::kDown, shape.hidden, shape.width)});
  }
  packed->bytes_each = (next - packed->memory.get()) / shape.count;
  return packed;
}

std::unique_ptr<MlaUp> Packer::pack(const MlaUpShape& shape, const MatrixSource& source,
                                    Buffer memory) {
  const int64_t head_rows = shape.nope + shape.value;
  check_source(source, shape.heads * head_rows, shape.latent, shape.format);
  auto packed = std::make_unique<PackedMlaUp>(shape);
  std::byte* next = memory.get();
  packed->memory = std::move(memory);

  const auto pack_heads = [&](int64_t rows, int64_t columns, int64_t first_row, bool transposed) {
    std::vector<PanelMatrix> heads(shape.heads);
    for (PanelMatrix& head : heads) head = place(next, rows, columns, head_format(shape));
    pool.for_each(shape.heads, [&](int64_t head, int /*worker*/) {
      for (int64_t panel = 0; panel < heads[head].panels(); ++panel) {
        pack_panel(kernels, {source, head * head_rows + first_row, transposed}, heads[head], panel);
      }
    });
    return heads;
  };
  packed->keys = pack_heads(shape.nope, shape.latent, 0, false);
  packed->absorb = pack_heads(shape.latent, shape.nope, 0, true);
  packed->values = pack_heads(shape.value, shape.latent, shape.nope, false);
  return packed;
}

}  // namespace shoal::cpu
