// Turns rows of weights or of the cache into panels.

#if defined(SHOAL_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_PANELS_INL_H
#undef SHOAL_CPU_PANELS_INL_H
#else
#define SHOAL_CPU_PANELS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "backend/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

inline constexpr int64_t kLineColumns = 32;

// Cache entries are too short and too scattered for the hardware to fetch them in time.
HWY_INLINE void prefetch_rows(std::span<const BF16* const> rows, int64_t first, int64_t end,
                              int64_t first_column, int64_t end_column) {
  for (int64_t row = first; row < std::min(end, std::ssize(rows)); ++row) {
    for (int64_t column = first_column; column < end_column; column += kLineColumns)
      hwy::Prefetch(rows[row] + column);
  }
}

// Moves four pairs of each of four rows, from `column`, to their places in a panel.
HWY_INLINE void transpose_pairs(const BF16* const* rows, int64_t column, BF16* out) {
  constexpr hn::Full128<uint16_t> kHalves;
  constexpr hn::Full128<uint32_t> kPairs;
  constexpr hn::Full128<uint64_t> kQuads;
  const auto load = [&](int row) HWY_ATTR {
    const auto* first = reinterpret_cast<const uint16_t*>(rows[row] + column);
    return hn::BitCast(kPairs, hn::LoadU(kHalves, first));
  };
  const auto store = [&](int64_t pair, auto values) HWY_ATTR {
    auto* first = reinterpret_cast<uint16_t*>(out + pair * 2 * kStripRows);
    hn::StoreU(hn::BitCast(kHalves, values), kHalves, first);
  };
  const auto low01 = hn::BitCast(kQuads, hn::InterleaveLower(kPairs, load(0), load(1)));
  const auto low23 = hn::BitCast(kQuads, hn::InterleaveLower(kPairs, load(2), load(3)));
  const auto high01 = hn::BitCast(kQuads, hn::InterleaveUpper(kPairs, load(0), load(1)));
  const auto high23 = hn::BitCast(kQuads, hn::InterleaveUpper(kPairs, load(2), load(3)));
  store(0, hn::InterleaveLower(kQuads, low01, low23));
  store(1, hn::InterleaveUpper(kQuads, low01, low23));
  store(2, hn::InterleaveLower(kQuads, high01, high23));
  store(3, hn::InterleaveUpper(kQuads, high01, high23));
}

inline void pack_rows(std::span<const BF16* const> rows, int64_t columns, BF16* panel) {
  const int64_t count = std::ssize(rows);
  const PanelLayout layout{kStripRows, columns};
  const int64_t whole_rows = count / 4 * 4;
  const int64_t whole_columns = columns / 8 * 8;
  prefetch_rows(rows, 0, kStripRows, 0, columns);
  for (int64_t first = 0; first < whole_rows; first += kStripRows) {
    const int64_t end = std::min(first + kStripRows, whole_rows);
    BF16* strip = panel + layout.row_offset(first);
    for (int64_t column = 0; column < whole_columns; column += 8) {
      if (column % kLineColumns == 0)
        prefetch_rows(rows, end, end + kStripRows, column, column + 1);
      for (int64_t row = first; row < end; row += 4) {
        transpose_pairs(&rows[row], column, strip + column * kStripRows + 2 * (row - first));
      }
    }
  }
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      std::memcpy(panel + layout.index(row, column), rows[row] + column, sizeof(BF16));
    }
    if (columns % 2 != 0) panel[layout.index(row, columns)] = BF16{};
  }
}

inline void pack_transposed(std::span<const BF16* const> rows, int64_t columns, BF16* panels) {
  constexpr hn::Rebind<uint16_t, FloatTag> kHalves;
  const int64_t count = std::ssize(rows);
  const PanelLayout layout{kStripRows, kTileKeys};  // Panels follow each other as strips do.
  constexpr int64_t kRowsAhead = 16;
  prefetch_rows(rows, 0, kRowsAhead, 0, columns);
  for (int64_t row = 0; row < count; row += 2) {
    prefetch_rows(rows, row + kRowsAhead, row + kRowsAhead + 2, 0, columns);
    const auto* even = reinterpret_cast<const uint16_t*>(rows[row]);
    const auto* odd = row + 1 < count ? reinterpret_cast<const uint16_t*>(rows[row + 1]) : nullptr;
    for_each_vector(0, columns, [=](auto at) HWY_ATTR {
      auto pairs = hn::PromoteTo(kWords, at.load(kHalves, even));
      if (odd != nullptr) pairs |= hn::ShiftLeft<16>(hn::PromoteTo(kWords, at.load(kHalves, odd)));
      hn::StoreU(pairs, kWords, reinterpret_cast<uint32_t*>(panels + layout.index(at.first, row)));
    });
  }
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
