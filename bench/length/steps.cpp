#include "bench/length/steps.h"

#include <numeric>

#include "base/arithmetic.h"
#include "bench/timing.h"
#include "cluster/control/remote_steps.h"
#include "compute/cpu/cpu_device.h"
#include "runtime/runner/staged_step.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal::bench {
namespace {

constexpr int64_t kPageTokens = 64;
constexpr int64_t kPrefillChunk = 8192;
constexpr int64_t kVocab = 49152;
constexpr int64_t kDecodeSteps = 256;
constexpr int64_t kSpareTokens = 4096;

// Of one step, in seconds.
struct StepTimes {
  double scheduler = 0;
  double link = 0;  // Writing it for a rank, and reading it there.
  double staging = 0;

  double total() const { return scheduler + link + staging; }
};

SchedulerOptions options_for(int64_t tokens) {
  return {.pages = (tokens + kSpareTokens) / kPageTokens,
          .page_size = kPageTokens,
          .max_running = 2,
          .prefill_tokens = kPrefillChunk};
}

Request prompt_of(int64_t tokens) {
  Request request{.sampling = {.max_new_tokens = kSpareTokens / 2}};
  for (int64_t i = 0; i < tokens; ++i)
    request.prompt.push_back(static_cast<TokenId>(mix_bits(i) % kVocab));
  return request;
}

// Takes each step from a scheduler to a rank's device, where nothing is computed.
class StepPath {
 public:
  explicit StepPath(const SchedulerOptions& options)
      : scheduler_(options),
        limits_{.context_length = options.pages * kPageTokens,
                .page_size = kPageTokens,
                .window_tokens = options.window_tokens,
                .recurrent = options.recurrent,
                .requests = options.max_running,
                .draft_tokens = 1 + options.drafts.most,
                .tokens = 2 * kPrefillChunk,
                .absorbed_tokens = kPrefillChunk,
                .logit_rows = kPrefillChunk,
                .long_row_tokens = kPrefillChunk,
                .sequences = kPrefillChunk},
        receiver_({kVocab, limits_.context_length, limits_.requests, limits_.tokens,
                   options.drafts.most}),
        host_(declare_arrays()),
        on_device_(declare_arrays()) {}

  double submit(Request request) {
    Submit event{RequestId{submitted_++}, std::make_shared<const Request>(std::move(request))};
    return seconds_of([&] { scheduler_.apply(std::move(event), effects_); });
  }

  double end_first() {
    return seconds_of([&] { scheduler_.apply(Cancel{RequestId{0}}, effects_); });
  }

  StepTimes step() {
    StepTimes times;
    StepPlan plan;
    times.scheduler = seconds_of([&] { plan = scheduler_.plan().value(); });
    StepResult result{.id = plan.id};
    for (StepRow& row : plan.rows) {
      const auto token = static_cast<TokenId>(mix_bits(row.length()) % kVocab);
      result.rows.push_back({.tokens = std::vector(row.samples ? 1 : 0, token)});
      if (plan.started.empty()) row.request = nullptr;
    }
    times.link = seconds_of([&] {
      plan = std::get<StepPlan>(cluster::decode_message(cluster::encode_message(std::move(plan))));
      receiver_.complete(plan);
    });
    times.staging = seconds_of([&] {
      StagedStep(std::move(plan), {}, {}, limits_, page_tables_, host_, on_device_)
          .upload(*device_);
    });
    effects_.clear();
    times.scheduler += seconds_of([&] { scheduler_.apply(std::move(result), effects_); });
    return times;
  }

  // Its steps, up to the first token.
  std::vector<StepTimes> prefill() {
    std::vector<StepTimes> steps{step()};
    while (effects_.empty()) steps.push_back(step());
    return steps;
  }

  StepTimes mean_decode_step() {
    StepTimes mean;
    for (int64_t i = 0; i < kDecodeSteps; ++i) {
      const StepTimes each = step();
      mean.scheduler += each.scheduler / kDecodeSteps;
      mean.link += each.link / kDecodeSteps;
      mean.staging += each.staging / kDecodeSteps;
    }
    return mean;
  }

 private:
  StepArrays declare_arrays() {
    ModelConfig model;
    model.vocab = kVocab;
    return declare_step_arrays(model, limits_, [this](int64_t bytes) {
      return memory_.emplace_back(device_->allocate(bytes)).get();
    });
  }

  const std::unique_ptr<Device> device_ = make_cpu_device({.threads = 1});
  std::vector<Buffer> memory_;
  Scheduler scheduler_;
  StepLimits limits_;
  cluster::StepReceiver receiver_;
  PageTables page_tables_;
  StepArrays host_;
  StepArrays on_device_;
  Effects effects_;
  int64_t submitted_ = 0;
};

double decode_step_with(const SchedulerOptions& options, int64_t tokens) {
  StepPath path(options);
  path.submit(prompt_of(tokens));
  path.prefill();
  return path.mean_decode_step().total();
}

// The second request is all in the tree, but has no checkpoint there, and no room to start.
double decode_step_before_a_waiting_request(int64_t tokens) {
  SchedulerOptions options = options_for(tokens);
  options.recurrent = true;
  StepPath path(options);
  path.submit(prompt_of(tokens));
  path.prefill();
  path.submit(prompt_of(tokens));
  path.step();
  return path.mean_decode_step().total();
}

// On the CPU back end, where it is the host's work.
double draw_with(SamplingRow row, int64_t tokens) {
  const std::unique_ptr<Device> device = make_cpu_device({.threads = 1});
  Workload workload;
  workload.vocab = kVocab;
  workload.max_logit_rows = 1;
  device->reserve(workload);
  std::vector<PageId> pages(ceil_div(tokens, kPageTokens));
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = static_cast<PageId>(i);
  const std::vector<TokenId> history = prompt_of(std::ssize(pages) * kPageTokens).prompt;
  const std::vector<float> logits(kVocab, 1);
  row.request_index = 0;
  row.length = static_cast<int32_t>(tokens);
  row.prompt_length = row.length - int32_t{kDecodeSteps};
  TokenId last = 0;
  TokenId drawn = 0;
  const Sample op{.logits = {logits.data(), {1, kVocab}},
                  .rows = {&row, {1}},
                  .pages = {pages.data(), {std::ssize(pages)}},
                  .token_pool = {history.data(), {std::ssize(pages), kPageTokens}},
                  .last_sampled_tokens = {&last, {1}},
                  .out = {&drawn, {1}}};
  device->ops().run(op);
  return seconds_of([&] { device->ops().run(op); });
}

}  // namespace

Costs step_costs(int64_t tokens) {
  StepPath path(options_for(tokens));
  path.submit(prompt_of(tokens));
  const std::vector<StepTimes> chunks = path.prefill();
  double whole = 0;
  for (const StepTimes& chunk : chunks) whole += chunk.total();
  const StepTimes decode = path.mean_decode_step();
  const double ending = path.end_first();
  const double submitting = path.submit(prompt_of(tokens + 100));
  const StepTimes next = path.step();
  Costs costs{{"First turn: all steps of the prefill", whole},
              {"First turn: releasing its pages", ending},
              {"Next turn: the prefix match", submitting + next.scheduler},
              {"Next turn: the copy to a rank", next.link},
              {"Decode step: the scheduler", decode.scheduler},
              {"Decode step: the copy to a rank", decode.link},
              {"Decode step: staging and upload", decode.staging}};
  // The first also carries the request, and the last is short.
  if (chunks.size() > 2) costs.emplace_back("A late chunk", chunks[chunks.size() - 2].total());
  return costs;
}

Costs special_step_costs(int64_t tokens) {
  SchedulerOptions both = options_for(tokens);
  both.window_tokens = 128;
  both.window_pages = 2 * kPrefillChunk / kPageTokens;
  both.recurrent = true;
  both.checkpoints = 8;
  SchedulerOptions drafting = options_for(tokens);
  drafting.drafts.most = 4;
  StepPath indexing(drafting);
  indexing.submit(prompt_of(tokens));
  return {{"Decode step: all, with windows and recurrent state", decode_step_with(both, tokens)},
          {"Decode step: all, while a request as long waits",
           decode_step_before_a_waiting_request(tokens)},
          {"N-gram drafts: the first token's step", indexing.prefill().back().total()},
          {"N-gram drafts: a decode step", indexing.mean_decode_step().total()},
          {"A CPU's draw with a frequency penalty", draw_with({.frequency_penalty = 1}, tokens)},
          {"A CPU's draw with a repetition penalty", draw_with({.repetition_penalty = 2}, tokens)}};
}

}  // namespace shoal::bench
