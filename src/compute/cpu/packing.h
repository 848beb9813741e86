#pragma once

#include <vector>

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/thread_pool.h"
#include "compute/ops/device.h"

namespace shoal::cpu {

// A non-owning matrix in panels.
struct PanelMatrix {
  std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  WeightFormat format = WeightFormat::kBF16;

  int64_t panels() const { return ceil_div(rows, kPanelRows); }
  int64_t rows_in(int64_t panel) const { return std::min(kPanelRows, rows - panel * kPanelRows); }

  std::byte* panel_data(int64_t panel) const { return data + panel * panel_bytes(columns, format); }

  float* panel_scales(int64_t panel) const {
    return reinterpret_cast<float*>(panel_data(panels())) +
           panel * panel_scale_count(columns, format);
  }

  Panel panel(int64_t index) const {
    return {panel_data(index), columns, panel_scales(index), columns, format};
  }
};

// Writes the true values of a row of a matrix that is neither FP8 nor NVFP4.
void read_packed_row(const Kernels& kernels, const PanelMatrix& matrix, int64_t row, float* out);

struct PackedMatrix final : Matrix {
  using Matrix::Matrix;
  Buffer memory;
  std::vector<PanelMatrix> parts;
};

struct PackedFfn {
  PanelMatrix gate;
  PanelMatrix up;
  PanelMatrix down;
};

struct PackedFfns final : Ffns {
  using Ffns::Ffns;
  Buffer memory;
  std::vector<PackedFfn> ffns;
  int64_t bytes_each = 0;

  std::vector<std::span<std::byte>> memory_of(int64_t index) const override {
    return {std::span(ffns[index].gate.data, bytes_each)};
  }
};

// Each list has one matrix a head.
struct PackedMlaUp final : MlaUp {
  using MlaUp::MlaUp;
  Buffer memory;
  std::vector<PanelMatrix> keys;    // W_UK
  std::vector<PanelMatrix> absorb;  // transpose(W_UK)
  std::vector<PanelMatrix> values;  // W_UV
};

// Fills `memory`, of Sizing::packed_bytes(shape), with a checkpoint's weights. It must be zeroed,
// or have been filled for the same shape.
struct Packer {
  const Kernels& kernels;
  ThreadPool& pool;

  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read, Buffer memory);
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read, Buffer memory);
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixReader& read, Buffer memory);
};

}  // namespace shoal::cpu
