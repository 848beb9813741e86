// Hyper-connections. A token's streams are written, multiplied by the next connection's weights,
// and read.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

// Divides each line of an n x n matrix by its sum + epsilon.
void normalize_lines(float* matrix, int64_t n, int64_t across, int64_t along, float epsilon) {
  for (float* line = matrix; line < matrix + n * across; line += across) {
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += line[i * along];
    for (int64_t i = 0; i < n; ++i) line[i * along] /= sum + epsilon;
  }
}

// Turns logits into the weights to mix with, in place.
void sinkhorn(const Kernels& kernels, const HyperConnection& connection, int64_t n, float* mix) {
  for (float* row = mix; row < mix + n * n; row += n) {
    const auto sum = static_cast<float>(kernels.exponentiate(row, kernels.max(row, n), 1, n, row));
    for (int64_t k = 0; k < n; ++k) row[k] = row[k] / sum + connection.epsilon;
  }
  for (int32_t round = 0; round < connection.rounds; ++round) {
    if (round > 0) normalize_lines(mix, n, n, 1, connection.epsilon);
    normalize_lines(mix, n, 1, n, connection.epsilon);
  }
}

class Mixer {
 public:
  Mixer(const Context& context, const MixStreams& op)
      : kernels_(context.kernels), scratch_(context.scratch), op_(op) {}

  int64_t parts() const { return ceil_div(op_.next.weight.shape[0], kDotWeightRows); }

  void write(int64_t t, int worker) const {
    if (op_.delta.data == nullptr) return;
    const float* delta = op_.delta.as<float>()[t].data;
    if (op_.apart.data != nullptr) {
      float* sum = scratch_.workers[worker].row.data();
      kernels_.blend(delta, 1, op_.apart.as<float>()[t].data, 1, hidden_, sum);
      delta = sum;
    }
    const View<float, 2> streams = streams_of(t);
    if (op_.mixes) return kernels_.mix_streams(delta, op_.coefficients[t].data, streams);
    for (int64_t k = 0; k < n_; ++k)
      kernels_.blend(streams[k].data, 1, delta, 1, hidden_, streams[k].data);
  }

  // One part of the weights, for up to kDotRows tokens.
  void project(int64_t first, int64_t tokens, int64_t part) const {
    const int64_t row = part * kDotWeightRows;
    const int64_t rows = std::min(kDotWeightRows, op_.next.weight.shape[0] - row);
    kernels_.dot_rows(op_.residual.rows(first, tokens), op_.next.weight.rows(row, rows),
                      scratch_.stream_logits.rows(first, tokens).slice(1, row, rows));
  }

  void read(int64_t t, int worker) const {
    const HyperConnection& next = op_.next;
    const View<float, 2> streams = streams_of(t);
    const float squares = kernels_.sum_of_squares(streams.data, n_ * hidden_);
    const float rms = std::sqrt(squares / static_cast<float>(n_ * hidden_) + op_.epsilon);
    const auto logit = [&](int64_t part, int64_t i) {
      const int64_t row = part * n_ + i;
      return scratch_.stream_logits[t][row] / rms * next.scale[part] + next.base[row];
    };
    const auto weight = [&](int64_t k) {
      const float own = sigmoid(logit(0, k)) + next.epsilon;
      if (op_.reads.data == nullptr) return own;
      const float earlier = op_.starts ? static_cast<float>(k == 0) : op_.reads[t][k];
      if (next.writes()) op_.reads[t][k] = own;
      return earlier;
    };

    float* merged = scratch_.workers[worker].row.data();
    kernels_.scale(streams.data, weight(0), hidden_, merged);
    for (int64_t k = 1; k < n_; ++k)
      kernels_.blend(merged, 1, streams[k].data, weight(k), hidden_, merged);
    kernels_.rms_norm(merged, op_.gain.data, op_.epsilon, hidden_, op_.out.as<float>()[t].data);
    if (!next.writes()) return;
    float* coefficients = op_.coefficients[t].data;
    for (int64_t k = 0; k < n_; ++k) coefficients[k] = 2 * sigmoid(logit(1, k));
    for (int64_t i = 0; i < n_ * n_; ++i) coefficients[n_ + i] = logit(2, i);
    sinkhorn(kernels_, next, n_, coefficients + n_);
  }

 private:
  View<float, 2> streams_of(int64_t t) const { return {op_.residual[t].data, {n_, hidden_}}; }

  const Kernels& kernels_;
  const Scratch& scratch_;
  const MixStreams& op_;
  int64_t n_ = op_.streams();
  int64_t hidden_ = op_.gain.shape[0];
};

}  // namespace

void CpuOps::run(const MixStreams& op) {
  const auto [tokens, width] = op.residual.shape;
  SHOAL_CHECK(tokens <= context_.scratch.stream_logits.shape[0] && op.streams() <= kMaxStreams,
              "{} tokens of {} streams exceed the reserved workload", tokens, op.streams());
  ThreadPool& pool = context_.pool;
  const Mixer mixer(context_, op);
  const int64_t blocks = ceil_div(tokens, kDotRows);
  const auto project = [&](int64_t block, int64_t part) {
    mixer.project(block * kDotRows, std::min(kDotRows, tokens - block * kDotRows), part);
  };

  // With enough tokens a thread takes its own through every step, while they are in its cache.
  if (blocks >= 2 * int64_t{pool.threads()}) {
    return pool.for_each(blocks, [&](int64_t block, int worker) {
      const int64_t end = std::min((block + 1) * kDotRows, tokens);
      for (int64_t t = block * kDotRows; t < end; ++t) mixer.write(t, worker);
      for (int64_t part = 0; part < mixer.parts(); ++part) project(block, part);
      for (int64_t t = block * kDotRows; t < end; ++t) mixer.read(t, worker);
    });
  }
  // With few, reading the weights takes longest, so threads share those.
  pool.for_each_row(tokens, width, [&](int64_t t, int worker) { mixer.write(t, worker); });
  pool.for_each_row(
      mixer.parts() * blocks, kDotWeightRows * width,
      [&](int64_t index, int /*worker*/) { project(index % blocks, index / blocks); });
  pool.for_each_row(tokens, width, [&](int64_t t, int worker) { mixer.read(t, worker); });
}

}  // namespace shoal::cpu
