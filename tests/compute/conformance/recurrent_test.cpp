#include <algorithm>
#include <cmath>

#include "compute/conformance/fixture.h"
#include "compute/conformance/scenarios.h"

namespace shoal::conformance {
namespace {

constexpr int64_t kStatePage = 32;
constexpr int32_t kPromptTokens = 75;

// A request's row in one call. Its drafts are wrong, and the next row may go back over them.
struct Row {
  int32_t first;
  int32_t sure;
  int32_t drafts = 0;
  bool resumes = false;
};

// Takes one request through an op in calls of any size, each beside a stranger's row.
template <class Op>
class Conversation {
 public:
  Conversation(Rig& rig, const Recurrence& layer, const Op& op)
      : rig_(rig), layer_(layer), op_(op) {
    Random random(3);
    inputs_ = layer.random_inputs(random, Batch({{kPromptTokens, kPromptTokens}}, kStatePage));
  }

  // Every output, and then the checkpoints.
  Result run(const std::vector<Row>& rows) {
    for (const Row& row : rows) call(row);
    Result all = rig_.read("checkpoints", op_.checkpoints);
    all.values.insert(all.values.begin(), outputs_.begin(), outputs_.end());
    all.width = 1;
    return all;
  }

 private:
  void call(const Row& row) {
    const int32_t before = calls_++ % 3 * 9;  // The stranger's tokens.
    const int32_t tokens = row.sure + row.drafts;
    if (row.resumes) span_ = {PageId{2}, checkpoint_of(row.first / kStatePage - 1), 0, row.first};
    span_.from = span_.to;
    span_.to =
        std::max(span_.from, static_cast<int32_t>(settled_position(row.first + row.sure - 1)));
    std::vector<Sequence> sequences{{before, tokens, row.first + tokens, 1, span_}};
    span_.checkpoint = kReservedPage;
    if (before > 0) sequences.insert(sequences.begin(), {0, before, before, 0, {PageId{3}}});

    const int64_t width = layer_.input_width();
    std::vector<float> inputs = Random(calls_).normals((before + tokens) * width);
    std::copy_n(&inputs_[row.first * width], row.sure * width, &inputs[before * width]);
    layer_.feed(rig_, inputs, op_);
    op_.sequences.rows = rig_.list(sequences);
    op_.sequences.max_tokens = std::max(before, tokens);
    op_.sequences.checkpoints =
        rig_.list<PageId>({kReservedPage, checkpoint_of(0), checkpoint_of(1), kReservedPage});
    rig_.run(op_);

    const std::vector<float> out = rig_.read("out", op_.out).values;
    const int64_t each = std::ssize(out) / (before + tokens);
    outputs_.resize(row.first * each);
    std::copy_n(&out[before * each], row.sure * each, std::back_inserter(outputs_));
  }

  static PageId checkpoint_of(int64_t page) { return static_cast<PageId>(page + 1); }

  Rig& rig_;
  Recurrence layer_;
  Op op_;
  std::vector<float> inputs_;
  std::vector<float> outputs_;
  StateSpan span_{PageId{1}};
  int32_t calls_ = 0;
};

std::vector<std::vector<Row>> ways_to_cut() {
  // Drafts cross a block's end and a page's, a draw is discarded, and the request is preempted.
  std::vector<std::vector<Row>> ways{{{0, 2},
                                      {2, 12},
                                      {14, 1, 7},
                                      {15, 1},
                                      {16, 1, 7},
                                      {15, 1, 2},
                                      {16, 1},
                                      {17, 13},
                                      {30, 1, 4},
                                      {31, 5},
                                      {32, 1, 0, true},
                                      {33, 1, 3},
                                      {34, 37},
                                      {64, 11, 0, true}}};
  if (!tests_all()) return ways;
  std::vector<Row>& one_by_one = ways.emplace_back();
  for (int32_t position = 0; position < kPromptTokens; ++position)
    one_by_one.push_back({position, 1, position % 8});
  return ways;
}

class Recurrences : public BackendTest {
 protected:
  void expect_same_bits(const Recurrence& layer, auto place) {
    const StateBatch room({{{kPromptTokens, kPromptTokens}}, {{18, 18}}}, kStatePage);
    const auto converse = [&](const std::vector<Row>& rows, int threads) {
      std::optional<Rig> rig = open(layer.workload(room), threads);
      return Conversation(*rig, layer, (layer.*place)(*rig, room)).run(rows);
    };
    const Result whole = converse({{0, kPromptTokens}}, 1);
    ASSERT_TRUE(std::isfinite(whole.values[kPromptTokens * layer.heads * layer.value_width - 1]));
    for (const std::vector<Row>& rows : ways_to_cut()) {
      EXPECT_EQ(describe_difference(converse(rows, 5), whole), "")
          << layer.key_width << " x " << layer.decays() << " in " << rows.size() << " calls";
    }
  }

  void expect_like_reference(const Recurrence& layer, const StateBatch& batch) {
    std::optional<Rig> rig = open(layer.workload(batch));
    Rig reference(make_reference_device(), layer.workload(batch), rig->precision());
    Mismatches found;
    compare("ShortConv", layer.convolve(*rig, batch), layer.convolve(reference, batch), found);
    compare("DeltaRule", layer.advance(*rig, batch), layer.advance(reference, batch), found);
    for (const Mismatch& mismatch : found) ADD_FAILURE() << mismatch.text;
  }
};

INSTANTIATE_TEST_SUITE_P(, Recurrences, testing::ValuesIn(cpu_backends_and({"reference", "cuda"})),
                         backend_name);

TEST_P(Recurrences, GiveTheSameBitsHoweverTokensFallIntoCalls) {
  std::vector<Recurrence> layers{{{2, 1, 128, 128}}, {{1, 1, 128, 128, kLeastLogDecay}}};
  if (GetParam() != "cuda") {
    layers.push_back({{4, 2, 8, 12}, true});
    layers.push_back({{4, 4, 16, 70, kLeastLogDecay}, true});
  }
  for (const Recurrence& layer : layers) {
    expect_same_bits(layer, &Recurrence::place_conv);
    expect_same_bits(layer, &Recurrence::place_rule);
  }
}

TEST_P(Recurrences, TakeLongPromptsAndManyHeads) {
  if (!tests_all() || GetParam() == "reference")
    GTEST_SKIP() << "for make test-all, on fast back ends";
  const StateBatch prompts({{{1100, 1127}, 16}, {kPadding}, {{1, 258}, 240}, {{130, 130}}}, 256);
  std::vector<Turn> decoding;
  for (int32_t length = 30; length < 36; ++length)
    decoding.push_back({{1, length}, static_cast<int32_t>(settled_position(length - 2))});
  for (const float bound : {0.0F, kLeastLogDecay}) {
    expect_like_reference({{4, bound < 0 ? 4 : 2, 128, 128, bound}, true}, prompts);
    expect_like_reference({{24, bound < 0 ? 24 : 8, 128, 128, bound}}, StateBatch(decoding, 32));
  }
}

}  // namespace
}  // namespace shoal::conformance
