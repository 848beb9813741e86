// draft_probe FOLDER DEVICE [EAGLE3|DSPARK FOLDER]: shows a drafter's logits, which no route of the
// server does.
// Each line of input is a prompt's ids, which is continued greedily. Each line of output is the
// JSON for a step that drafted.

#include <fmt/ranges.h>

#include <iostream>
#include <iterator>
#include <numeric>
#include <sstream>

#include "compute/ops/forwarding_device.h"
#include "model/families/draft_models.h"
#include "model/families/families.h"
#include "runtime/runner/bench.h"
#include "text/tokenizer/token_classes.h"

namespace shoal {
namespace {

class DraftWatcher final : public ForwardingDevice<DraftWatcher> {
 public:
  explicit DraftWatcher(std::unique_ptr<Device> inner) : ForwardingDevice(std::move(inner)) {}

  std::optional<std::vector<std::vector<float>>> logits;  // The first row's, in each pass.

  void watch(const auto& op) { forward(op); }
  void watch(const AcceptDrafts& op) {
    logits.emplace();
    forward(op);
  }
  void watch(const Sample& op) {
    if (logits) {
      std::vector<float>& row = logits->emplace_back(op.logits.shape[1]);
      download(row.data(), op.logits.data, std::ssize(row) * int64_t{sizeof(float)});
    }
    forward(op);
  }
};

void probe(const std::vector<std::string>& words) {
  const std::string& device_name = words[1];
  DraftWatcher device(open_device(device_name));
  ModelConfig model = read_model_config(words[0], "{}");
  std::vector<int32_t> classes;
  if (model.token_classes > 0) classes = token_classes(Tokenizer::load(words[0]));
  const auto open = [&](const std::string& folder, const auto& config) {
    return checkpoint_source(folder, config.quantization,
                             {.aliases = config.names.aliases, .token_classes = classes});
  };
  std::unique_ptr<TensorSource> source = open(words[0], model);
  SamplingParams sampling{.max_new_tokens = 32, .temperature = 0};
  if (words.size() == 4)
    sampling.logit_bias = {{5, 50}, {6, 50}};  // So a random drafter is often right.
  if (model.bundled_draft) {
    attach_bundled_draft(model);
  } else if (words.size() == 4) {
    attach_draft_model(model, words[2] == "EAGLE3" ? DraftMethod::kEagle3 : DraftMethod::kDSpark,
                       words[3]);
    source = with_draft_model(std::move(source), open(words[3], *model.draft_model));
  }
  const int64_t page_size =
      std::lcm(device_name == "cuda" ? 64 : 4, cache_needs(model).page_multiple);
  const PlanOptions options{.max_running_requests = 2,
                            .chunked_prefill_size = round_up(192, page_size),
                            .page_size = page_size,
                            .graphs = false,
                            .mtp = true,
                            .draft_tokens = 4};
  const MemoryPlan plan = make_plan(model, options, {false, 16 * kGiB}, device.sizing());
  Runner runner(plan, device, nullptr, *source);
  Scheduler scheduler = scheduler_for(plan);
  int64_t id = 0;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::vector<TokenId> text(std::istream_iterator<TokenId>(words), {});
    const Request request{.prompt = text, .sampling = sampling};
    Effects effects;
    scheduler.apply(Submit{RequestId{id++}, std::make_shared<Request>(request)}, effects);
    while (std::optional<StepPlan> step = scheduler.plan()) {
      device.logits.reset();
      const StepResult result = runner.launch(std::move(*step))();
      scheduler.apply(result, effects);
      const RowResult& row = result.rows[0];
      text.insert(text.end(), row.tokens.begin(), row.tokens.end());
      if (!device.logits) continue;
      fmt::println(R"({{"text": {}, "new": {}, "cached": {}, "drafts": {}, "logits": {}}})", text,
                   row.tokens.size(), effects.back().second.cached_tokens, row.next_drafts,
                   *device.logits);
    }
  }
}

}  // namespace
}  // namespace shoal

int main(int count, char** words) {
  try {
    if (count != 3 && count != 5)
      throw shoal::invalid("usage: draft_probe FOLDER DEVICE [EAGLE3|DSPARK FOLDER]");
    shoal::probe({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
