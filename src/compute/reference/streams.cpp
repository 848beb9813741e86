#include <algorithm>
#include <cmath>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

void write_to_streams(const MixStreams& op, int64_t t) {
  const int64_t n = op.streams();
  const View<float, 2> streams(op.residual[t].data, {n, op.gain.shape[0]});
  std::vector<float> before(n);
  for (int64_t i = 0; i < streams.shape[1]; ++i) {
    float delta = op.delta.as<float>()[t][i];
    if (op.apart.data != nullptr) delta += op.apart.as<float>()[t][i];
    for (int64_t k = 0; k < n; ++k) before[k] = streams[k][i];
    for (int64_t k = 0; k < n; ++k) {
      if (!op.mixes) {
        streams[k][i] += delta;
        continue;
      }
      float sum = op.coefficients[t][k] * delta;
      for (int64_t j = 0; j < n; ++j) sum += op.coefficients[t][n + j * n + k] * before[j];
      streams[k][i] = sum;
    }
  }
}

std::vector<float> connection_logits(const MixStreams& op, int64_t t) {
  const HyperConnection& next = op.next;
  const int64_t width = op.residual.shape[1];
  const float* streams = op.residual[t].data;
  const float rms =
      std::sqrt(dot(streams, streams, width) / static_cast<float>(width) + op.epsilon);
  std::vector<float> logits(next.weight.shape[0]);
  for (int64_t r = 0; r < std::ssize(logits); ++r) {
    const float scale = next.scale[std::min<int64_t>(r / op.streams(), 2)];
    logits[r] = dot(next.weight[r].data, streams, width) / rms * scale + next.base[r];
  }
  return logits;
}

// Sinkhorn's iteration, which tends to a matrix whose rows and columns all sum to 1.
void balance(View<float, 2> mix, const HyperConnection& connection) {
  const int64_t n = mix.shape[0];
  const auto normalize = [&](int64_t across, int64_t along) {
    for (int64_t line = 0; line < n; ++line) {
      float sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += mix.data[line * across + i * along];
      for (int64_t i = 0; i < n; ++i)
        mix.data[line * across + i * along] /= sum + connection.epsilon;
    }
  };
  for (int64_t j = 0; j < n; ++j) {
    softmax({mix[j].data, mix[j].data + n});
    for (int64_t k = 0; k < n; ++k) mix[j][k] += connection.epsilon;
  }
  for (int32_t round = 0; round < connection.rounds; ++round) {
    if (round > 0) normalize(n, 1);
    normalize(1, n);
  }
}

}  // namespace

void ReferenceOps::run(const MixStreams& op) {
  const int64_t n = op.streams();
  const int64_t hidden = op.gain.shape[0];
  for (int64_t t = 0; t < op.residual.shape[0]; ++t) {
    if (op.delta.data != nullptr) write_to_streams(op, t);
    const std::vector<float> logits = connection_logits(op, t);
    std::vector<float> merged(hidden);
    for (int64_t k = 0; k < n; ++k) {
      float weight = sigmoid(logits[k]) + op.next.epsilon;
      if (op.reads.data != nullptr) {
        const float earlier = op.starts ? static_cast<float>(k == 0) : op.reads[t][k];
        if (op.next.writes()) op.reads[t][k] = weight;
        weight = earlier;
      }
      for (int64_t i = 0; i < hidden; ++i) merged[i] += weight * op.residual[t][k * hidden + i];
    }
    rms_norm(merged.data(), op.gain, op.epsilon, op.out.as<float>()[t].data);
    if (!op.next.writes()) continue;
    float* coefficients = op.coefficients[t].data;
    for (int64_t k = 0; k < n; ++k) coefficients[k] = 2 * sigmoid(logits[n + k]);
    std::copy_n(&logits[2 * n], n * n, coefficients + n);
    balance({coefficients + n, {n, n}}, op.next);
  }
}

void ReferenceOps::run(const MixSnapshots& op) {
  const int64_t hidden = op.gain.shape[0];
  for (int64_t t = 0; t < op.residual.shape[0]; ++t) {
    float* sum = op.residual[t].data;
    for (const ConstActivations<2>& added : {op.delta, op.apart}) {
      for (int64_t i = 0; added.data != nullptr && i < hidden; ++i)
        sum[i] += added.as<float>()[t][i];
    }
    const auto candidate = [&](int64_t k) { return k < op.count ? op.snapshots[t][k].data : sum; };
    std::vector<float> weights(op.count + 1);
    std::vector<float> normed(hidden);
    for (int64_t k = 0; k <= op.count; ++k) {
      rms_norm(candidate(k), op.score_gain, op.epsilon, normed.data());
      weights[k] = dot(normed.data(), op.score_weight.data, hidden);
    }
    softmax(weights);
    std::vector<float> mixture(hidden);
    for (int64_t k = 0; k <= op.count; ++k) {
      for (int64_t i = 0; i < hidden; ++i) mixture[i] += weights[k] * candidate(k)[i];
    }
    if (op.mixture.data != nullptr) std::ranges::copy(mixture, op.mixture.as<float>()[t].data);
    rms_norm(mixture.data(), op.gain, op.epsilon, op.out.as<float>()[t].data);
    if (!op.sets_aside) continue;
    std::copy_n(sum, hidden, op.snapshots[t][op.count].data);
    std::fill_n(sum, hidden, 0.0F);
  }
}

}  // namespace shoal::reference
