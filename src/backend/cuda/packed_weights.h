#pragma once

#include "backend/cuda/gemm/gemm.h"
#include "ops/device.h"
#include "ops/weights.h"

namespace shoal::cuda {

struct DeviceMatrix {
  Buffer values;
  Buffer scales;
  MatrixView view;
};

struct PackedMatrix final : Matrix {
  using Matrix::Matrix;
  DeviceMatrix matrix;
};

struct PackedFfns final : Ffns {
  using Ffns::Ffns;
  DeviceMatrix gate_up;
  DeviceMatrix down;
};

struct PackedMlaUp final : MlaUp {
  using MlaUp::MlaUp;
  DeviceMatrix expand;
  DeviceMatrix absorb;
};

inline const PackedMatrix& packed(const Matrix* weights) {
  return *static_cast<const PackedMatrix*>(weights);
}
inline const PackedFfns& packed(const Ffns* weights) {
  return *static_cast<const PackedFfns*>(weights);
}
inline const PackedMlaUp& packed(const MlaUp* weights) {
  return *static_cast<const PackedMlaUp*>(weights);
}

}  // namespace shoal::cuda
