#include <algorithm>
#include <cmath>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {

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

void multiply(View<const float, 2> in, const PlainMatrix& weight, int64_t first_row,
              View<float, 2> out) {
  std::vector<float> row(weight.values.columns);
  for (int64_t r = 0; r < out.shape[1]; ++r) {
    weight.values.read_row(first_row + r, row.data());
    for (int64_t t = 0; t < in.shape[0]; ++t) out[t][r] = dot(in[t].data, row.data(), in.shape[1]);
  }
}

void apply_ffn(View<const float, 2> in, const PlainFfns& ffns, int64_t index, View<float, 2> out) {
  const PlainFfns::One& ffn = ffns.ffns[index];
  const std::array shape{in.shape[0], ffn.gate.values.rows};
  std::vector<float> gate(shape[0] * shape[1]);
  std::vector<float> up(gate.size());
  multiply(in, ffn.gate, 0, {gate.data(), shape});
  multiply(in, ffn.up, 0, {up.data(), shape});
  if (const float limit = ffns.shape().limit; limit > 0) {
    for (float& value : gate) value = std::min(value, limit);
    for (float& value : up) value = std::clamp(value, -limit, limit);
  }
  for (size_t i = 0; i < up.size(); ++i) up[i] *= gate[i] / (1 + std::exp(-gate[i]));
  multiply({up.data(), shape}, ffn.down, 0, out);
}

void ReferenceOps::run(const Embed& op) {
  const MatrixSource& table = static_cast<const StackedMatrix*>(op.table)->parts[0].values;
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    const TokenId token = op.tokens[t].token.resolve(op.last_sampled_tokens.data);
    if (op.token_pool.data != nullptr) op.token_pool.data[op.tokens[t].slot] = token;
    for (int64_t first = 0; first < op.residual.shape[1]; first += table.columns) {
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
  apply_ffn(op.in.as<float>(), *static_cast<const PlainFfns*>(op.weights), 0, op.out.as<float>());
}

void ReferenceOps::run(const GatherRows& op) {
  for (int64_t i = 0; i < op.indices.shape[0]; ++i) {
    std::copy_n(op.in.as<float>()[op.indices[i]].data, op.in.shape[1], op.out.as<float>()[i].data);
  }
}

}  // namespace shoal::reference
