#include <array>

#include "compute/cuda/gemm/coded_groups.cuh"
#include "compute/cuda/gemm/nibbles.h"
#include "compute/cuda/kernel/launch.cuh"
#include "compute/cuda/kernel/vectors.cuh"
#include "compute/cuda/packed_weights.h"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

struct Bf16Table {
  const BF16* values;
  int64_t hidden;

  SHOAL_DEVICE Vector read(TokenId token, int column) const {
    return load_vector(values + token * hidden + column);
  }
};

// In the layout of nibbles.h.
struct Mxfp4Table {
  const uint32_t* words;
  const uint8_t* scales;
  int64_t blocks;

  SHOAL_DEVICE Vector read(TokenId token, int column) const {
    const int64_t block = column / kFp8Block;
    const int word = column / 32 % 4;
    const uint32_t* codes = words + ((token / 2 * blocks + block) * 2 + token % 2) * 16 + word;
    const uint32_t exponent = scales[((token / 8 * blocks + block) * 8 + token % 8) * 4 + word];
    Vector values;
    SHOAL_UNROLL
    for (int i = 0; i < kVector; i += 2, codes += 4)
      unpack_bf16(tiny_float_pair(*codes, column / kVector % 4), values.at[i], values.at[i + 1]);
    return scaled(scaled(values, 0x1p126F), float_of(exponent << 23));
  }
};

struct CodedTable {
  const uint8_t* panels;
  int64_t panel_bytes;
  CodedPanelLayout layout;
  int zero;
  bool has_levels;
  std::array<int8_t, kIq4Levels.size()> levels;

  SHOAL_DEVICE Vector read(TokenId token, int column) const {
    const int row = token % int{kPanelRows};
    const int within = column % static_cast<int>(layout.block_columns);
    const int group = within / static_cast<int>(layout.group_columns);
    const uint8_t* block = panels + token / kPanelRows * panel_bytes +
                           column / static_cast<int>(layout.block_columns) * layout.block_bytes();
    const GroupScale scaling = read_group_scale(layout, block, group, row);
    const int first_quad = within % static_cast<int>(layout.group_columns) / int{kQuadColumns};
    Vector values;
    SHOAL_UNROLL
    for (int quad = 0; quad < kVector / kQuadColumns; ++quad) {
      const uint32_t codes = read_quad(block + layout.codes_at(group), row, first_quad + quad);
      SHOAL_UNROLL
      for (int i = 0; i < kQuadColumns; ++i) {
        const auto code = static_cast<int>(codes >> 8 * i & 0xFF);
        const int level = has_levels ? levels[code] : code - zero;
        values.at[quad * kQuadColumns + i] =
            scaling.scale * static_cast<float>(level) - scaling.minimum;
      }
    }
    return values;
  }

  // A byte for each code.
  SHOAL_DEVICE uint32_t read_quad(const uint8_t* group, int row, int quad) const {
    if (layout.bits == 8) return reinterpret_cast<const uint32_t*>(group)[quad * kPanelRows + row];
    const uint8_t* unit = group + quad / kUnitQuads * layout.unit_bytes();
    const auto read_plane = [&](const QuadBits& at) -> uint32_t {
      if (at.bits == 0) return 0;
      const uint32_t word =
          reinterpret_cast<const uint32_t*>(unit + at.offset)[row % kHalfPanelRows];
      return word >> (at.shift + row / kHalfPanelRows * 4) & 0x01010101U * ((1U << at.bits) - 1);
    };
    const QuadBits low = layout.low_bits(quad % kUnitQuads);
    return read_plane(low) | read_plane(layout.high_bits(quad % kUnitQuads)) << low.bits;
  }
};

// A block a token.
template <class Table>
struct EmbedKernel {
  static constexpr int kThreads = 256;

  Embed op;
  Table table;
  int64_t hidden;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    StepToken step = op.tokens[row];
    const TokenId token = step.token.resolve(op.last_sampled_tokens.data);
    step.token = TokenRef::known(token);
    if (thread_index() == 0 && op.token_pool.data != nullptr) op.token_pool.data[step.slot] = token;
    if (thread_index() == 0 && op.resolved.data != nullptr) op.resolved[row] = step;
    for (int i = thread_index() * kVector; i < hidden; i += kThreads * kVector) {
      const Vector values = table.read(token, i);
      for (int64_t column = i; column < op.residual.shape[1]; column += hidden) {
        store_vector(&op.residual[row][column], values);
      }
    }
  }
};

}  // namespace

void launch_embed(Queue& queue, const Embed& op) {
  const Grid grid{op.tokens.shape[0]};
  if (op.table == nullptr) return launch(queue, grid, EmbedKernel<Bf16Table>{op, {}, 0});
  const MatrixView& table = packed(op.table).matrix.view;
  const int64_t hidden = table.layout.columns;
  if (has_fp4_codes(table.layout.format)) {
    const Mxfp4Table lines{reinterpret_cast<const uint32_t*>(table.values),
                           reinterpret_cast<const uint8_t*>(table.scales),
                           table.layout.column_blocks()};
    return launch(queue, grid, EmbedKernel<Mxfp4Table>{op, lines, hidden});
  }
  if (table.coded == nullptr) {
    const Bf16Table rows{reinterpret_cast<const BF16*>(table.values), hidden};
    return launch(queue, grid, EmbedKernel<Bf16Table>{op, rows, hidden});
  }
  const CodedPart& part = table.coded->parts[0];
  const BlockCoding& coding = block_of(part.format);
  const CodedTable panels{reinterpret_cast<const uint8_t*>(table.values),
                          part.panel_bytes,
                          CodedPanelLayout(part.format),
                          coding.zero,
                          coding.has_levels,
                          kIq4Levels};
  launch(queue, grid, EmbedKernel<CodedTable>{op, panels, hidden});
}

}  // namespace shoal::cuda
