#include <cmath>
#include <deque>

#include "bench/gpu/sections.h"
#include "bench/gpu/short_r1.h"
#include "bench/timing.h"
#include "compute/cuda/cuda_module.h"
#include "compute/ops/forwarding_device.h"
#include "runtime/runner/runner.h"

namespace shoal::bench {
namespace {

constexpr int64_t kPageSize = 64;

// Notes the graphs that are replayed, so that they can be timed with nothing between them.
class GraphWatcher final : public ForwardingDevice<GraphWatcher> {
 public:
  explicit GraphWatcher(std::unique_ptr<Device> inner) : ForwardingDevice(std::move(inner)) {}

  std::function<void()> capture(std::function<void()> calls) override {
    const std::function<void()>& graph = graphs_.emplace_back(inner_->capture(std::move(calls)));
    return [this, &graph] {
      replayed_.push_back(&graph);
      graph();
    };
  }

  // The mean time of the graphs that `step` replays, queued `repeats` times over.
  double time_graphs_of(const std::function<void()>& step, int64_t repeats) {
    replayed_.clear();
    step();
    SHOAL_CHECK(!replayed_.empty(), "the step replayed no graph");
    return seconds_of([&] {
             for (int64_t i = 0; i < repeats; ++i) {
               for (const auto* graph : replayed_) (*graph)();
             }
             wait_for(*this);
           }) /
           static_cast<double>(repeats);
  }

  void watch(const auto& op) { forward(op); }

 private:
  std::deque<std::function<void()>> graphs_;
  std::vector<const std::function<void()>*> replayed_;
};

// Feeds the runner random tokens, so that the experts vary. Each request index has pages of its
// own.
class Steps {
 public:
  Steps(const MemoryPlan& plan, Device& device)
      : plan_(plan), runner_(plan, device, nullptr, *dummy_source()) {}

  void prefill(int32_t request_index, int64_t tokens) {
    const int64_t most = plan_.limits.prefill_tokens;
    for (int64_t first = 0; first < tokens; first += most) {
      collect(
          runner_.launch({.rows = {row(request_index, first, std::min(most, tokens - first))}}));
    }
  }

  // The mean time of `steps` steps at one position. As in the server, one is always queued ahead.
  double decode(int64_t batch, int64_t position, int64_t steps) {
    PendingStep pending = launch(batch, position);
    const auto advance = [&] { collect(std::exchange(pending, launch(batch, position))); };
    advance();
    const double seconds = seconds_of([&] {
      for (int64_t i = 0; i < steps; ++i) advance();
    });
    collect(pending);
    return seconds / static_cast<double>(steps);
  }

  void decode_once(int64_t batch, int64_t position) { collect(launch(batch, position)); }

 private:
  PendingStep launch(int64_t batch, int64_t position) {
    StepPlan step;
    for (int32_t request_index = 0; request_index < batch; ++request_index)
      step.rows.push_back(row(request_index, position, 1));
    return runner_.launch(std::move(step));
  }

  StepRow row(int32_t request_index, int64_t first, int64_t tokens) {
    StepRow row{.request = request_,
                .request_index = request_index,
                .first_position = first,
                .samples = true};
    for (int64_t i = 0; i < tokens; ++i) {
      row.tokens.push_back(
          TokenRef::known(static_cast<TokenId>(mix_bits(draws_++) % plan_.model.vocab)));
    }
    const int64_t first_page = 1 + request_index * plan_.limits.context_length / kPageSize;
    for (int64_t i = 0; i < ceil_div(row.length(), kPageSize); ++i) {
      row.pages.push_back(static_cast<PageId>(first_page + i));
    }
    return row;
  }

  static void collect(const PendingStep& step) {
    if (std::ranges::any_of(step().rows, &RowResult::non_finite)) {
      throw failure("the model gave non-finite logits, so its speed means nothing",
                    "run tools/test-gpu");
    }
  }

  const MemoryPlan& plan_;
  Runner runner_;
  std::shared_ptr<const Request> request_ =
      std::make_shared<Request>(Request{.sampling = {.temperature = 0}});
  uint64_t draws_ = 0;
};

// All weights but the embedding and the experts that no token picks, and the cache. The number of
// picked experts is what even routing would give.
int64_t bytes_of_step(const MemoryPlan& plan, const Sizing& sizing, int64_t batch, int64_t keys) {
  const MoeWorkload& moe = plan.workload.moe[0];
  const double unpicked =
      std::pow(1 - static_cast<double>(moe.top_k) / static_cast<double>(moe.routed_experts), batch);
  int64_t experts = 0;
  for (int64_t layer = 0; layer < plan.model.layer_count(); ++layer) {
    if (plan.model.layers[layer].has_experts()) experts += sizing.packed_bytes(moe.experts);
  }
  return plan.bytes.weights - 2 * plan.model.vocab * plan.workload.hidden -
         std::llround(unpicked * static_cast<double>(experts)) +
         batch * keys * plan.kv_bytes_per_token;
}

}  // namespace

void time_decode_step(const Stopwatch& watch) {
  const GpuOptions& options = watch.options();
  const int64_t keys = options.size(4096, kPageSize);
  const int64_t request_indices = options.size(128, 2);
  GraphWatcher device(open_cuda_device(options.module, 0, {.fa3 = true}));
  const MemoryPlan plan = make_plan(
      short_r1(options.rehearse ? kRehearsalR1 : "{}"),
      {.context_length = keys,
       .max_total_tokens = request_indices * keys,
       .max_running_requests = request_indices,
       .page_size = kPageSize,
       .graph_batches = {1, request_indices}},
      {.gpu = true, .memory_bytes = cuda_memory(options.module, 0).free_bytes}, device.sizing());
  std::optional<Steps> steps;
  const double start = seconds_of([&] {
    steps.emplace(plan, device);
    steps->prefill(0, 1);
  });
  for (int32_t request_index = 0; request_index < request_indices; ++request_index)
    steps->prefill(request_index, keys - 1);
  for (const int64_t batch : {int64_t{1}, request_indices}) {
    const int64_t repeats = options.size(50, 1);
    std::vector<double> seconds;
    std::vector<double> idle;
    for (int64_t sample = 0; sample < options.size(5, 1); ++sample) {
      seconds.push_back(steps->decode(batch, keys - 1, repeats));
      const auto step = [&] { steps->decode_once(batch, keys - 1); };
      idle.push_back(1 - device.time_graphs_of(step, repeats) / seconds.back());
    }
    watch.print(
        fmt::format("R1 cut to {} layers, decode {} x {}", plan.model.layer_count(), batch, keys),
        {bytes_of_step(plan, device.sizing(), batch, keys)}, seconds);
    if (!options.rehearse)
      fmt::print("  between its graphs: {:.1f}% of a step\n", 100 * median(idle));
  }
  if (!options.rehearse)
    fmt::print("dummy weights, graphs and the first token took {:.1f} s\n", start);
}

}  // namespace shoal::bench
