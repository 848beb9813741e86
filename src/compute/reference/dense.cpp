#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

float join(const Glu& glu, float gate, float up) {
  if (glu.gate_bound > 0) {
    return glu.gate_bound * std::tanh(gate / glu.gate_bound) * sigmoid(gate) * glu.up_bound *
           std::tanh(up / glu.up_bound);
  }
  if (glu.limit > 0) {
    gate = std::min(gate, glu.limit);
    up = std::clamp(up, -glu.limit, glu.limit);
  }
  return up * (gate / (1 + std::exp(-gate)));
}

}  // namespace

float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

float log_add_exp(float a, float b) {
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

void rms_norm(const float* in, View<const float, 1> gain, float epsilon, float* out) {
  const int64_t width = gain.shape[0];
  const float scale = 1 / std::sqrt(dot(in, in, width) / static_cast<float>(width) + epsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = gain[i] * (in[i] * scale);
}

std::vector<float> layer_norm(const float* in, View<const float, 1> gain, View<const float, 1> bias,
                              float epsilon) {
  const int64_t width = gain.shape[0];
  std::vector<float> values(in, in + width);
  const float mean = std::accumulate(in, in + width, 0.0F) / static_cast<float>(width);
  for (float& value : values) value -= mean;
  rms_norm(values.data(), gain, epsilon, values.data());
  for (int64_t i = 0; i < width; ++i) values[i] += bias[i];
  return values;
}

void multiply(View<const float, 2> in, const PlainMatrix& weight, int64_t first_row,
              View<float, 2> out) {
  // A few rows are summed side by side, each in the order of dot().
  constexpr int64_t kRows = 16;
  std::vector<float> row(weight.values.columns);
  std::vector<std::array<float, kRows>> columns(row.size());
  for (int64_t first = 0; first < out.shape[1]; first += kRows) {
    const int64_t count = std::min(kRows, out.shape[1] - first);
    for (int64_t r = 0; r < count; ++r) {
      weight.values.read_row(first_row + first + r, row.data());
      for (size_t i = 0; i < row.size(); ++i) columns[i][r] = row[i];
    }
    for (int64_t t = 0; t < in.shape[0]; ++t) {
      std::array<float, kRows> sums{};
      for (int64_t i = 0; i < in.shape[1]; ++i) {
#pragma GCC unroll 16
        for (int64_t r = 0; r < kRows; ++r) sums[r] += in[t][i] * columns[i][r];
      }
      std::copy_n(sums.begin(), count, &out[t][first]);
    }
  }
}

void apply_ffn(View<const float, 2> in, const PlainFfns& ffns, int64_t index, View<float, 2> out,
               const FfnTaps& taps, std::span<const int64_t> rows, int64_t each) {
  const PlainFfns::One& ffn = ffns.ffns[index];
  const std::array shape{in.shape[0], ffn.gate.values.rows};
  std::vector<float> gate(shape[0] * shape[1]);
  std::vector<float> up(gate.size());
  multiply(in, ffn.gate, 0, {gate.data(), shape});
  multiply(in, ffn.up, 0, {up.data(), shape});
  const int64_t width = shape[1];
  for (int64_t row = 0; row < shape[0]; ++row) {
    const bool is_tapped = taps.exist() && taps.adapters[rows[row] / each][0] != 0;
    for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
      if (is_tapped) {
        gate[at] += taps.addends.as<float>()[rows[row]][i];
        up[at] += taps.addends.as<float>()[rows[row]][width + i];
      }
      up[at] = join(ffns.shape().glu, gate[at], up[at]);
      if (is_tapped) taps.activated.as<float>()[rows[row]][i] = up[at];
    }
  }
  multiply({up.data(), shape}, ffn.down, 0, out);
}

void ReferenceOps::run(const Embed& op) {
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    const TokenId token = op.tokens[t].token.resolve(op.last_sampled_tokens.data);
    if (op.token_pool.data != nullptr) op.token_pool.data[op.tokens[t].slot] = token;
    if (op.table != nullptr) {
      const MatrixSource& table = static_cast<const StackedMatrix*>(op.table)->parts[0].values;
      for (int64_t first = 0; first < op.residual.shape[1]; first += table.columns)
        table.read_row(token, &op.residual[t][first]);
    }
    if (op.resolved.data == nullptr) continue;
    op.resolved[t] = op.tokens[t];
    op.resolved[t].token = TokenRef::known(token);
  }
}

void ReferenceOps::run(const AddNorm& op) {
  for (int64_t t = 0; t < op.residual.shape[0]; ++t) {
    if (op.delta.data != nullptr) {
      for (int64_t i = 0; i < op.residual.shape[1]; ++i) {
        op.residual[t][i] += op.delta.as<float>()[t][i];
      }
    }
    rms_norm(op.residual[t].data, op.gain, op.epsilon, op.out.as<float>()[t].data);
  }
}

void ReferenceOps::run(const RmsNorm& op) {
  const auto values = op.values.as<float>();
  for (int64_t t = 0; t < values.shape[0]; ++t) {
    for (int64_t group = 0; group < values.shape[1]; ++group) {
      rms_norm(values[t][group].data, op.gain, op.epsilon, values[t][group].data);
    }
  }
}

void ReferenceOps::run(const Gate& op) {
  if (op.gain.data != nullptr) run(RmsNorm{op.values, op.gain, op.epsilon});
  const auto values = op.values.as<float>();
  for (int64_t t = 0; t < values.shape[0]; ++t) {
    for (int64_t group = 0; group < values.shape[1]; ++group) {
      for (int64_t i = 0; i < values.shape[2]; ++i) {
        const float gate = op.gates.as<float>()[t][group][i % op.gates.shape[2]];
        values[t][group][i] *= sigmoid(gate) * (op.function == GateFunction::kSilu ? gate : 1);
      }
    }
  }
}

void ReferenceOps::run(const Linear& op) {
  const auto out = op.out.as<float>();
  int64_t column = 0;
  for (const PlainMatrix& part : static_cast<const StackedMatrix*>(op.weight)->parts) {
    multiply(op.in.as<float>(), part, 0, out.slice(1, column, part.values.rows));
    column += part.values.rows;
  }
  if (op.bias.data == nullptr) return;
  for (int64_t t = 0; t < out.shape[0]; ++t) {
    for (int64_t i = 0; i < out.shape[1]; ++i) out[t][i] += op.bias[i];
  }
}

void ReferenceOps::run(const FeedForward& op) {
  std::vector<int64_t> rows(op.in.shape[0]);
  std::iota(rows.begin(), rows.end(), 0);
  apply_ffn(op.in.as<float>(), *static_cast<const PlainFfns*>(op.weights), 0, op.out.as<float>(),
            op.taps, rows, 1);
}

void ReferenceOps::run(const MergeRows& op) {
  const auto out = op.out.as<float>();
  const int64_t parts = op.in.shape[1] / out.shape[1];
  for (int64_t t = 0; t < out.shape[0]; ++t) {
    for (int64_t i = 0; i < out.shape[1]; ++i) {
      float sum = 0;
      for (int64_t part = 0; part < parts; ++part) sum += op.in[t][part * out.shape[1] + i];
      out[t][i] = (op.adds ? out[t][i] : 0) + sum / static_cast<float>(parts);
    }
  }
}

void ReferenceOps::run(const GatherRows& op) {
  for (int64_t i = 0; i < op.indices.shape[0]; ++i) {
    std::copy_n(op.in.as<float>()[op.indices[i]].data, op.in.shape[1], op.out.as<float>()[i].data);
  }
}

}  // namespace shoal::reference
