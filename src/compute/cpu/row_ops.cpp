// The ops that treat each token's row on its own.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"
#include "compute/cpu/packing.h"

namespace shoal::cpu {

void CpuOps::run(const Embed& op) {
  const auto resolve = [&](int64_t t) {
    return op.tokens[t].token.resolve(op.last_sampled_tokens.data);
  };
  // Padding rows share a slot, so this part stays on one thread.
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    if (op.token_pool.data != nullptr) op.token_pool.data[op.tokens[t].slot] = resolve(t);
    if (op.resolved.data == nullptr) continue;
    op.resolved[t] = op.tokens[t];
    op.resolved[t].token = TokenRef::known(resolve(t));
  }
  if (op.table == nullptr) return;

  const PanelMatrix& table = static_cast<const PackedMatrix&>(*op.table).parts[0];
  context_.pool.for_each_row(
      op.tokens.shape[0], op.residual.shape[1], [&](int64_t t, int /*worker*/) {
        const TokenId id = resolve(t);
        SHOAL_CHECK(id >= 0 && id < table.rows, "the token is {} of {}", id, table.rows);
        float* out = op.residual[t].data;
        read_packed_row(context_.kernels, table, id, out);
        for (int64_t first = table.columns; first < op.residual.shape[1]; first += table.columns) {
          std::copy_n(out, table.columns, out + first);
        }
      });
}

void CpuOps::run(const AddNorm& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, hidden] = op.residual.shape;
  context_.pool.for_each_row(tokens, hidden, [&](int64_t t, int /*worker*/) {
    float* residual = op.residual[t].data;
    if (op.delta.data != nullptr) {
      kernels.blend(residual, 1, op.delta.as<float>()[t].data, 1, hidden, residual);
    }
    kernels.rms_norm(residual, op.gain.data, op.epsilon, hidden, op.out.as<float>()[t].data);
  });
}

void CpuOps::run(const RmsNorm& op) {
  const auto [tokens, groups, width] = op.values.shape;
  context_.pool.for_each_row(tokens, groups * width, [&](int64_t t, int /*worker*/) {
    for (int64_t group = 0; group < groups; ++group) {
      float* values = op.values.as<float>()[t][group].data;
      context_.kernels.rms_norm(values, op.gain.data, op.epsilon, width, values);
    }
  });
}

void CpuOps::run(const Gate& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, groups, width] = op.values.shape;
  context_.pool.for_each_row(tokens, groups * width, [&](int64_t t, int /*worker*/) {
    for (int64_t group = 0; group < groups; ++group) {
      float* values = op.values.as<float>()[t][group].data;
      const float* gates = op.gates.as<float>()[t][group].data;
      if (op.gain.data != nullptr)
        kernels.rms_norm(values, op.gain.data, op.epsilon, width, values);
      if (op.gates.shape[2] == width) {
        kernels.gate(gates, op.function, width, values);
      } else {
        float factor = 1;
        kernels.gate(gates, op.function, 1, &factor);
        kernels.scale(values, factor, width, values);
      }
    }
  });
}

void CpuOps::run(const QkSquares& op) {
  context_.pool.for_each_row(op.query.shape[0], op.query.shape[1], [&](int64_t t, int /*worker*/) {
    for (const int64_t part : {0, 1}) {
      const auto row = (part == 0 ? op.query : op.key).as<float>()[t];
      op.out[t][part] = context_.kernels.sum_of_squares(row.data, row.shape[0]);
    }
  });
}

void CpuOps::run(const QkNorm& op) {
  context_.pool.for_each_row(op.query.shape[0], op.query.shape[1], [&](int64_t t, int /*worker*/) {
    for (const int64_t part : {0, 1}) {
      const auto row = (part == 0 ? op.query : op.key).as<float>()[t];
      context_.kernels.normalize(row.data, 1 / std::sqrt(op.mean_square(t, part) + op.epsilon),
                                 (part == 0 ? op.query_gain : op.key_gain).data, row.shape[0],
                                 row.data);
    }
  });
}

void CpuOps::run(const GatherRows& op) {
  const auto [rows, width] = op.out.shape;
  context_.pool.for_each_row(rows, width, [&](int64_t row, int /*worker*/) {
    std::copy_n(op.in.as<float>()[op.indices[row]].data, width, op.out.as<float>()[row].data);
  });
}

void CpuOps::run(const MergeRows& op) {
  const auto [tokens, width] = op.out.shape;
  const int64_t parts = op.in.shape[1] / width;
  const float share = 1 / static_cast<float>(parts);
  context_.pool.for_each_row(tokens, parts * width, [&](int64_t t, int /*worker*/) {
    float* out = op.out.as<float>()[t].data;
    if (!op.adds) context_.kernels.scale(op.in[t].data, share, width, out);
    for (int64_t part = op.adds ? 0 : 1; part < parts; ++part)
      context_.kernels.blend(out, 1, &op.in[t][part * width], share, width, out);
  });
}

void CpuOps::run(const Combine& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, hidden] = op.out.shape;
  const int64_t top_k = op.slots.shape[1];
  context_.pool.for_each_row(tokens, top_k * hidden, [&](int64_t t, int /*worker*/) {
    constexpr int64_t kRun = 1024;
    for (int64_t first = 0; first < hidden; first += kRun) {
      const int64_t count = std::min(kRun, hidden - first);
      std::array<float, kRun> sums{};  // Not `out`, which may hold the shared expert's row.
      const auto add = [&](const float* row, float weight) {
        kernels.blend(sums.data(), 1, row + first, weight, count, sums.data());
      };
      for (int64_t k = 0; k < top_k; ++k) {
        if (op.slots[t][k] == kNoSlot) continue;
        add(op.rows.as<float>().data + op.row_of(t, k) * hidden, op.weight_of(t, k));
      }
      if (op.shared.data != nullptr) add(op.shared.as<float>()[t].data, 1);
      std::copy_n(sums.data(), count, op.out.as<float>()[t].data + first);
    }
  });
}

void CpuOps::run(const WidenLogits& op) {
  for (int64_t row = 0; row < op.out.shape[0]; ++row) {
    for (int64_t token = 0; token < op.out.shape[1]; ++token) op.run_token(row, token);
  }
}

void CpuOps::run(const AcceptDrafts& op) {
  for (int64_t row = 0; row < op.rows.shape[0]; ++row) op.run_row(row);
}

}  // namespace shoal::cpu
