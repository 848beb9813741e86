#include "runtime/runner/runner.h"

#include <gtest/gtest.h>

#include <random>

#include "runtime/runner/bench.h"
#include "runtime/runner/recording_device.h"
#include "runtime/runner/replica.h"

namespace shoal {
namespace {

constexpr int64_t kVocab = 320;
constexpr const char* kTiny = R"({"hidden_size": 8, "intermediate_size": 8, "q_lora_rank": 8,
  "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4,
  "moe_intermediate_size": 4, "num_attention_heads": 1})";

StepRow decode_row(int32_t request_index, int64_t position, std::vector<PageId> pages,
                   float temperature) {
  return {.request = std::make_shared<Request>(Request{
              .prompt = {1},
              .sampling = {.temperature = temperature, .logit_bias = {{request_index, 1}}}}),
          .request_index = request_index,
          .first_position = position,
          .tokens = {TokenRef::last_sampled(request_index)},
          .pages = pages,
          .samples = true,
          .window_pages = std::move(pages)};
}

TEST(Runner, TwoDecodeBatchesInOneBucketMakeTheSameCalls) {
  for (const char* model : {"{}", kGrouped, kWideNorm, kSparse, kSmallWindowed}) {
    RecordingDevice device;
    Bench bench(device, model, {.graph_batches = {1, 4}});
    const auto calls_of = [&](std::vector<StepRow> rows) {
      device.calls.clear();
      bench.runner.launch({.rows = std::move(rows)})();
      return device.calls;
    };
    const int64_t replays = device.replays;
    const auto two = calls_of({decode_row(0, 3, {PageId{1}}, 0), decode_row(9, 0, {PageId{5}}, 0)});
    const auto three =
        calls_of({decode_row(4, 40, {PageId{7}, PageId{2}, PageId{3}}, 1),
                  decode_row(1, 2, {PageId{4}}, 0), decode_row(2, 9, {PageId{6}}, 2)});
    EXPECT_EQ(device.replays - replays, 4);  // A forward graph and a sampling graph, twice.
    EXPECT_EQ(two, three);
    EXPECT_NE(two, calls_of({decode_row(0, 3, {PageId{1}}, 0)}));
  }
}

TEST(Runner, MasksAreAwaitedAfterTheForwardPassAndReachTheirRows) {
  for (const bool graphs : {false, true}) {
    RecordingDevice device;
    Bench bench(device, kTiny, {.graphs = graphs, .graph_batches = {4}});
    StepPlan step{.rows = {decode_row(0, 0, {PageId{1}}, 1), decode_row(1, 0, {PageId{2}}, 1),
                           decode_row(2, 0, {PageId{3}}, 0)}};
    step.rows[0].masked = step.rows[2].masked = true;
    size_t calls_before_masks = 0;
    step.masks = std::async(std::launch::deferred, [&] {
      calls_before_masks = device.calls.size();
      std::vector<MaskWord> words(2 * mask_words(kVocab));
      words[0] = mask_bit(7);
      words.back() = mask_bit(kVocab - 1);
      return words;
    });
    const StepResult result = bench.runner.launch(std::move(step))();
    EXPECT_EQ(calls_before_masks + 1, device.calls.size());  // Only Sample comes after.
    EXPECT_EQ(result.rows[0].tokens[0], 7);
    EXPECT_EQ(result.rows[2].tokens[0], kVocab - 1);
  }
}

TEST(Runner, AnEmptyStepRunsEveryLayerAndRoutesNothing) {
  RecordingDevice device;
  Bench bench(device, "{}", {});
  device.routed_slots.clear();
  EXPECT_TRUE(bench.runner.launch({})().rows.empty());
  EXPECT_EQ(device.routed_slots, std::set{kNoSlot});
}

TEST(Runner, DummyWeightsRouteToEveryExpert) {
  RecordingDevice device;
  Bench bench(device, "{}", {});
  device.routed_slots.clear();
  bench.run({scored_request(100, 1, 0)});
  EXPECT_EQ(device.routed_slots.size(), 16);
}

TEST(Runner, TheLastFfnSkipsTheRowsBeforeTheFirstWithLogits) {
  RecordingDevice device;
  Bench bench(device, R"({"num_hidden_layers": 3})", {});
  const auto run_from = [&](std::optional<int64_t> prompt_start) {
    Request request = scored_request(40, 1, 0);
    request.logprobs->prompt_start = prompt_start;
    request.cache_salt = std::to_string(prompt_start.value_or(-1));
    device.routed_rows.clear();
    return bench.run({request})[0];
  };
  const std::vector<float> all = run_from(0);
  EXPECT_EQ(device.routed_rows, (std::vector<int64_t>{40, 40}));
  EXPECT_EQ(run_from(30), std::vector(all.end() - 10, all.end()));
  EXPECT_EQ(device.routed_rows, (std::vector<int64_t>{40, 10}));
  EXPECT_EQ(run_from(std::nullopt), std::vector{all.back()});
  EXPECT_EQ(device.routed_rows, (std::vector<int64_t>{40, 1}));
}

class AnyLimits : public testing::TestWithParam<bool> {};

// The runner aborts if a step has more tokens, rows or pages than the plan gave it room for.
TEST_P(AnyLimits, AndAnyBatchGiveEachRequestItsSoloResultInThePlannedMemory) {
  const auto solo_device = make_reference_device();
  const bool windowed = GetParam();
  const char* model = windowed ? kSmallWindowed : kTiny;
  Bench solo(*solo_device, model, {});
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): the run must repeat.
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random() % (most - least + 1));
  };
  for (int round = 0; round < 24; ++round) {
    const int64_t page_size = windowed ? 4 * between(1, 5) : between(1, 20);
    const bool huge_steps = round % 8 == 0;  // They pass the tiles of attention and of the logits.
    const PlanOptions options{.context_length = 200,
                              .max_total_tokens = huge_steps ? 8000 : between(220, 600),
                              .max_running_requests = huge_steps ? 200 : between(1, 12),
                              .chunked_prefill_size = -1,
                              .max_prefill_tokens = huge_steps ? 3000 : between(1, 300),
                              .page_size = page_size,
                              .window_ratio = round % 4 == 2 ? std::optional(0.1) : std::nullopt,
                              .graph_max_batch = between(1, 8),
                              .mtp = round % 3 == 1,
                              .draft_tokens = round % 3 == 0 ? 1 : between(2, windowed ? 9 : 5)};
    const auto device = make_reference_device();
    Bench bench(*device, model, options);
    std::vector<Request> requests(huge_steps ? 160 : between(1, 12));
    for (Request& request : requests) {
      request = scored_request(between(1, huge_steps ? 30 : 170), between(0, 30), between(0, 3));
      if (between(0, 1) == 0) request.logprobs->prompt_start.reset();
    }

    const auto together = bench.run(requests);
    EXPECT_EQ(device->allocated_bytes(), bench.plan.bytes.allocated());
    for (size_t i = 0; i < requests.size(); ++i) {
      const std::vector<float> alone = solo.run({requests[i]})[0];
      ASSERT_EQ(together[i].size(), alone.size());
      for (size_t j = 0; j < alone.size(); ++j) ASSERT_NEAR(together[i][j], alone[j], 1e-4);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, AnyLimits, testing::Bool(),
                         [](const auto& info) { return info.param ? "windowed" : "latent"; });

// The output head then gets more rows than a rank's step has tokens, or choices of experts.
TEST(Runner, EveryAttentionGroupMayScoreAPromptAtOnce) {
  Load load(8);
  for (size_t group = 0; group < load.size(); ++group) {
    load[group].push_back(scored_request(130, 1, group));
  }
  const Setting setting{.device = "cpu"};
  const Logprobs2d expected = Replica(setting, {}).run(load);
  const Logprobs2d actual = Replica(setting, {.tp = 8, .dp = 8, .dp_attention = true}).run(load);
  for (size_t i = 0; i < load.size(); ++i) {
    ASSERT_EQ(actual[i].size(), 130);
    for (size_t j = 0; j < actual[i].size(); ++j) ASSERT_NEAR(actual[i][j], expected[i][j], 0.05);
  }
}

using DeviceAndModel = std::tuple<std::string, std::string>;
class WholeModel : public testing::TestWithParam<DeviceAndModel> {};

// Needs no Python, so it also runs from prebuilt binaries. The bounds are those that the
// comparisons with transformers use.
TEST_P(WholeModel, AgreesWithTheReferenceThroughChunksAndGraphs) {
  const auto& [device_name, model_name] = GetParam();
  const std::map<std::string, const char*> models{{"latent", "{}"},      {"fp8", kFp8},
                                                  {"grouped", kGrouped}, {"wide_norm", kWideNorm},
                                                  {"sparse", kSparse},   {"windowed", kWindowed}};
  const char* model = models.at(model_name);
  if (const auto reason = why_unavailable(device_name)) GTEST_SKIP() << *reason;
  const std::unique_ptr<Device> device = open_device(device_name, 2);
  const PlanOptions options{.max_running_requests = 4,
                            .chunked_prefill_size = model == kWindowed ? 128 : 192,
                            .page_size = model == kWindowed ? 128 : 64,
                            .graph_batches = {4},
                            .fp8_kv = model_name == "sparse"};
  const std::vector requests{scored_request(20, 12, 1), scored_request(200, 8, 2),
                             scored_request(3, 9, 3)};
  const auto reference = make_reference_device();
  const auto expected = Bench(*reference, model, options).run(requests);
  const auto actual = Bench(*device, model, options).run(requests);

  const bool fp8_activations = model_name == "fp8" && device->sizing().quantizes_activations();
  for (size_t i = 0; i < requests.size(); ++i) {
    ASSERT_EQ(actual[i].size(), expected[i].size());
    std::vector<float> errors(actual[i].size());
    std::ranges::transform(actual[i], expected[i], errors.begin(),
                           [](float a, float b) { return std::abs(a - b); });
    std::ranges::sort(errors);
    EXPECT_LT(errors[errors.size() / 2], fp8_activations ? 0.15 : 0.05) << "request " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, WholeModel,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("latent", "fp8", "grouped", "wide_norm",
                                                          "sparse", "windowed")),
                         [](const testing::TestParamInfo<DeviceAndModel>& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

}  // namespace
}  // namespace shoal
