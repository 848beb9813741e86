#include <gtest/gtest.h>

#include <set>

#include "runtime/runner/bench.h"
#include "runtime/runner/recording_device.h"

namespace shoal {
namespace {

// Sampled from few tokens, so that the text repeats itself, though not for long. The penalty is
// unknown to the MTP layer, and makes it miss.
Request repetitive_request(int64_t length, int64_t new_tokens, uint64_t seed) {
  Request request = scored_request(length, new_tokens, seed);
  request.sampling = {.max_new_tokens = new_tokens,
                      .frequency_penalty = seed % 2 == 0 ? 0 : 0.5F,
                      .seed = seed,
                      .logit_bias = {{1, 20}, {2, 19}, {3, 18}}};
  request.logprobs->prompt_start.reset();
  return request;
}

using Case = std::tuple<std::string, std::string>;
class Speculation : public testing::TestWithParam<Case> {};

TEST_P(Speculation, ChangesNoBitInOrOutOfGraphs) {
  const auto& [device_name, drafter] = GetParam();
  if (const auto reason = why_unavailable(device_name)) GTEST_SKIP() << *reason;
  const std::map<std::string, const char*> models{
      {"ngram", kGrouped}, {"mtp", kFp8}, {"sparse_mtp", kSparse}, {"windowed_mtp", kWindowed}};
  const char* model = models.at(drafter);
  const int64_t page_size = model == kWindowed ? 128 : 64;
  // The third request ends early. Until it does, the batch is too large for any graph.
  PlanOptions options{.max_running_requests = 3,
                      .chunked_prefill_size = page_size,
                      .page_size = page_size,
                      .graph_batches = {2},
                      .fp8_kv = model == kSparse,
                      .deterministic = true};
  const std::vector requests{repetitive_request(page_size - 10, 24, 1),
                             repetitive_request(2, 28, 2), repetitive_request(12, 8, 3)};
  const Logprobs2d expected = Bench(*open_device(device_name), model, options).run(requests);

  options.mtp = drafter != "ngram";
  options.draft_tokens = 3;
  const std::unique_ptr<Device> device = open_device(device_name);
  Bench bench(*device, model, options);
  EXPECT_EQ(bench.run(requests), expected);

  std::set<int64_t> kept_of_two;
  std::map<RequestId, DraftCounts> before;
  for (const auto& [id, output] : bench.effects) {
    const DraftCounts step = output.drafts - std::exchange(before[id], output.drafts);
    if (step.checked == 2) kept_of_two.insert(step.kept);
  }
  EXPECT_EQ(kept_of_two, (std::set<int64_t>{0, 1, 2}));
}

INSTANTIATE_TEST_SUITE_P(
    Devices, Speculation,
    testing::Combine(testing::ValuesIn(cpu_backends_and({"reference", "cuda"})),
                     testing::Values("ngram", "mtp", "sparse_mtp", "windowed_mtp")),
    [](const testing::TestParamInfo<Case>& info) {
      return std::get<0>(info.param) + "_" + std::get<1>(info.param);
    });

StepRow drafted_row(int32_t request_index, int64_t position, std::vector<TokenId> drafts) {
  const std::vector pages{PageId{2 * request_index + 1}, PageId{2 * request_index + 2}};
  return {.request = std::make_shared<Request>(Request{.prompt = {1}}),
          .request_index = request_index,
          .first_position = position,
          .tokens = {TokenRef::known(5)},
          .pages = pages,
          .samples = true,
          .drafts = std::move(drafts),
          .next_drafts = 2,
          .window_pages = pages};
}

TEST(Drafts, AreCheckedAndMadeInsideGraphsHoweverTheyFallAmongTheRows) {
  for (const char* model : {kSparse, kSmallWindowed}) {
    RecordingDevice device;
    Bench bench(device, model, {.graph_batches = {2}, .mtp = true, .draft_tokens = 4});
    const auto calls_of = [&](std::vector<StepRow> rows) {
      device.calls.clear();
      const int64_t replays = device.replays;
      bench.runner.launch({.rows = std::move(rows)})();
      EXPECT_EQ(device.replays - replays, 5);  // Forward, sample, the MTP cache, and two drafts.
      return device.calls;
    };
    const auto one = calls_of({drafted_row(0, 15, {1, 2, 3})});
    EXPECT_EQ(one, calls_of({drafted_row(3, 2, {}), drafted_row(1, 20, {7})}));
  }
}

// What a server that only decodes relies on: no state of the MTP layer is kept outside the pages.
TEST(Drafts, DependOnlyOnThePagesAndTheLastToken) {
  const auto drafts_after_moving_to = [](int32_t request_index) {
    const auto device = make_reference_device();
    Bench bench(*device, "{}", {.mtp = true, .draft_tokens = 4});
    StepRow row = drafted_row(0, 0, {});
    row.tokens = {TokenRef::known(9), TokenRef::known(8), TokenRef::known(7)};
    row.next_drafts = request_index == 0 ? 3 : 0;
    const TokenId first = bench.runner.launch({.rows = {row}})().rows[0].tokens[0];
    if (request_index != 0) bench.runner.launch({.rows = {drafted_row(request_index, 0, {4})}})();
    row.request_index = request_index;
    row.first_position = 3;
    row.tokens = {TokenRef::known(first)};
    row.next_drafts = 3;
    return bench.runner.launch({.rows = {row}})().rows[0].next_drafts;
  };
  EXPECT_EQ(drafts_after_moving_to(0).size(), 3);
  EXPECT_EQ(drafts_after_moving_to(5), drafts_after_moving_to(0));
}

}  // namespace
}  // namespace shoal
