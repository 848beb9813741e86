#include <cmath>

#include "compute/conformance/fixture.h"
#include "compute/conformance/scenarios.h"

namespace shoal::conformance {
namespace {

constexpr Pooling kOverlapping{{512, 64, 4, 2}};

// The recurrence against the softmax that it stands for.
TEST_P(Contract, PoolKeysGivesTheSoftmaxMeanOfTwoOverlappingGroups) {
  const WindowBatch batch({{8, 8}}, 128, 2);
  std::optional<Rig> rig = open(kOverlapping.workload(batch));
  PoolKeys op = kOverlapping.place(*rig, batch);
  Random random(1);
  const std::vector<float> values = random.normals(8 * op.values.shape[1]);
  const std::vector<float> gates = random.normals(std::ssize(values));
  const std::vector<float> bias = random.normals(op.bias.elements());
  op.bias = rig->floats<2>(op.bias.shape, bias, Strides::kDense);
  op.values = rig->floats<2>(op.values.shape, values);
  op.gates = rig->floats<2>(op.gates.shape, gates);
  rig->run(op);

  const int64_t width = kOverlapping.width;
  Result expected{"means", {}, width};
  for (int64_t channel = 0; channel < width; ++channel) {
    double sum = 0;
    double weights = 0;
    for (int64_t position = 0; position < 8; ++position) {
      const int64_t column = position / 4 * width + channel;
      const int64_t at = position * 2 * width + column;
      const double weight = std::exp(double{gates[at]} + bias[position % 4 * 2 * width + column]);
      sum += weight * values[at];
      weights += weight;
    }
    expected.values.push_back(static_cast<float>(sum / weights));
  }
  Result means = kOverlapping.read(*rig, op)[1];
  const int64_t state = batch.window.slot(0, 0) / batch.page_size * kKeptStates + 7;
  const float* second_series = &means.values[state * op.states.shape[2] + width];
  means.values = std::vector(second_series, second_series + width);
  EXPECT_EQ(describe_difference(means, expected), "");
}

TEST_P(Contract, PoolKeysGivesTheSameBitsInAnyChunksAndAfterRejectedDrafts) {
  const WindowBatch batch({{150, 260}}, 128, 2);
  for (const Pooling& pooling :
       {kOverlapping, Pooling{{512, 64, 128, 1}}, Pooling{{128, 64, 4, 2, true}},
        Pooling{{.width = 128, .ratio = 4, .for_index = true, .in_slots = true}}}) {
    std::optional<Rig> alone = open(pooling.workload(batch), 1);
    const Results whole = pooling.pool(*alone, batch);

    std::optional<Rig> rig = open(pooling.workload(batch));
    const PoolKeys all = pooling.place(*rig, batch);
    // Rejected drafts bring other rows than those that later take their positions.
    const auto run = [&](int64_t first, int64_t count, int64_t first_row) {
      PoolKeys op = all;
      op.values = op.values.rows(first_row, count);
      op.gates = op.gates.rows(first_row, count);
      op.sequences = batch.place_part(*rig, first, count);
      if (pooling.in_slots) op.sequences.window_pages = {};
      rig->run(op);
    };
    int64_t first = 0;
    for (const int64_t count : {1, 2, 13, 1, 1, 90, 3, 35, 4}) {
      run(first, std::min(kKeptStates - 1, batch.rows() - first), 60);
      run(first, count, first);
      first += count;
    }
    ASSERT_EQ(first, batch.rows());
    Results chunked = pooling.read(*rig, all);
    for (size_t i = 0; i < whole.size(); ++i) {
      chunked[i].variance = 0;
      EXPECT_EQ(describe_difference(chunked[i], whole[i]), "")
          << pooling.ratio << " " << whole[i].name;
    }
  }
}

}  // namespace
}  // namespace shoal::conformance
