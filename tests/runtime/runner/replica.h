#pragma once

// A dummy model in any layout, with the ranks as threads.

#include <random>
#include <thread>

#include "compute/ops/forwarding_device.h"
#include "model/parallel/in_process_fabric.h"
#include "runtime/runner/bench.h"

namespace shoal {

inline constexpr const char* kSmall =
    R"({"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 3,
  "num_attention_heads": 8, "intermediate_size": 16, "q_lora_rank": 8, "kv_lora_rank": 8,
  "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4, "moe_intermediate_size": 8,
  "num_experts_per_tok": 3})";
inline constexpr const char* kCudaSized = R"({"num_attention_heads": 8, "intermediate_size": 512,
  "moe_intermediate_size": 512, "hidden_size": 256, "n_routed_experts": 8,
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";

// Fills fresh memory with NaN, so that a sum or a route that touches padding shows.
class PoisonedDevice final : public ForwardingDevice<PoisonedDevice> {
 public:
  explicit PoisonedDevice(std::unique_ptr<Device> inner) : ForwardingDevice(std::move(inner)) {}

  Buffer allocate(int64_t bytes) override {
    Buffer memory = ForwardingDevice::allocate(bytes);
    const std::vector<std::byte> poison(bytes, std::byte{0xFF});
    upload(memory.get(), poison.data(), bytes);
    wait_for(*this);
    return memory;
  }
  void watch(const auto& op) { forward(op); }
};

// Dummy weights, whose router may send every token to the first experts.
class Weights final : public TensorSource {
 public:
  explicit Weights(bool skewed) : skewed_(skewed) {}

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    return dummy_->matrix(name, format);
  }
  std::vector<float> vector(const TensorName& name) override {
    std::vector<float> values = dummy_->vector(name);
    if (skewed_ && name.name.ends_with("correction_bias")) std::fill_n(values.begin(), 3, 9.0F);
    return values;
  }
  HostTable table(const TensorName& name) override { return dummy_->table(name); }

 private:
  bool skewed_;
  std::unique_ptr<TensorSource> dummy_ = std::make_unique<EchoingWeights>();
};

struct Setting {
  std::string device = "reference";
  const char* model = kSmall;
  std::vector<LayerSpec> layers;  // If any, in place of the model's.
  bool skewed = false;
  bool deterministic = false;
  bool mtp = false;
  bool restless = false;  // Where the layout allows, steps are halved and experts move after each.
  bool poisoned = true;
  bool counts_load = true;
  int64_t dispatch_tokens = 12;
  int64_t prefill_tokens = 140;
  Hardware hardware{false, 64 * kGiB};
  OffloadOptions offload;
  std::function<std::unique_ptr<Device>(std::unique_ptr<Device>, const ExpertSplit&)> add_host;
};

// Requests for each group. With fewer groups, neighbours' requests go to one.
using Load = std::vector<std::vector<Request>>;

// Runs each call on every rank at once.
inline void on_every_rank(int64_t ranks, const std::function<void(int64_t)>& call) {
  std::vector<std::jthread> threads(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(call, rank);
}

// A replica's ranks behind one Executor for each group.
class Replica {
 public:
  Replica(const Setting& setting, const LayoutOptions& layout)
      : meeting_(layout.pp, layout.tp), ranks_(layout.replica_ranks()) {
    const int64_t groups = layout.dp;
    PlanOptions options{
        .layout = layout,
        .max_total_tokens = std::max<int64_t>(1024, 2 * setting.prefill_tokens),
        .max_running_requests = 80 * groups,
        .chunked_prefill_size = setting.prefill_tokens * groups,
        .page_size = 4,
        .graph_batches = {1, 8},
        .dispatch_tokens = setting.dispatch_tokens,
        .mtp = setting.mtp,
        .draft_tokens = setting.mtp ? 4 : 1,
        .experts = {.count_load = setting.counts_load,
                    .rebalance = setting.restless && layout.ep > 1 && !setting.offload.is_wanted(),
                    .spread_tokens = setting.restless,
                    .overlap_tokens = setting.restless ? std::optional<int64_t>(1) : std::nullopt},
        .deterministic = setting.deterministic,
        .offload = setting.offload};
    for (Rank& rank : ranks_) rank.device = open_device(setting.device);
    ModelConfig model = parse_model_config(kLatentModel, setting.model);
    if (!setting.layers.empty()) model.layers = setting.layers;
    std::vector<MemoryPlan> stages;
    for (options.stage = 0; options.stage < layout.pp; ++*options.stage)
      stages.push_back(make_plan(model, options, setting.hardware, ranks_[0].device->sizing()));
    plan_ = stages.back();
    for (Rank& rank : ranks_) {
      if (plan_.split.offloads())
        rank.device = setting.add_host(std::move(rank.device), plan_.split);
      if (setting.poisoned) rank.device = std::make_unique<PoisonedDevice>(std::move(rank.device));
    }
    on_every_rank(std::ssize(ranks_), [&](int64_t number) {
      Rank& rank = ranks_[number];
      MemoryPlan plan = stages[number / layout.tp];
      plan.layout.rank = number % layout.tp;
      rank.fabrics = meeting_.fabrics(plan.layout.stage, plan.layout.rank, *rank.device);
      Weights weights(setting.skewed);
      rank.runner.emplace(plan, *rank.device, rank.fabrics.stage.get(), weights,
                          StartUp{.neighbours = rank.fabrics.neighbours()});
    });
  }

  Logprobs2d run(const Load& load) {
    const int64_t groups = plan_.layout.attention_groups;
    std::vector<Scheduler> schedulers;
    while (std::ssize(schedulers) < groups) schedulers.push_back(scheduler_for(plan_));
    Effects effects;
    int64_t requests = 0;
    for (size_t i = 0; i < load.size(); ++i) {
      for (const Request& request : load[i]) {
        schedulers[i * groups / load.size()].apply(
            Submit{RequestId{requests++}, std::make_shared<Request>(request)}, effects);
      }
    }
    while (step(schedulers, effects)) {
    }
    return logprobs_in(effects, 0, requests);
  }

  std::map<RequestId, std::vector<TokenId>> drafts;  // All that were checked.
  int64_t halved_steps = 0;
  std::vector<int64_t> load_of_last_layer;  // By expert.

 private:
  struct Rank {
    std::unique_ptr<Device> device;
    RankFabrics fabrics;
    std::optional<Runner> runner;
  };

  bool step(std::vector<Scheduler>& schedulers, Effects& effects) {
    std::vector<StepPlan> steps;
    std::vector<StepSize> sizes;
    sizes.reserve(schedulers.size());
    for (Scheduler& scheduler : schedulers) {
      sizes.push_back(steps.emplace_back(scheduler.plan().value_or(StepPlan{})).size());
    }
    if (std::ranges::max(sizes, {}, &StepSize::tokens).tokens == 0) return false;
    const ExpertOrders orders = next_orders();
    for (StepPlan& step : steps) {
      step.groups = sizes;
      step.experts = orders;
    }
    const int64_t ways = plan_.layout.attention_tp;
    std::vector<StepResult> results(ranks_.size());
    on_every_rank(std::ssize(ranks_), [&](int64_t number) {
      results[number] = ranks_[number].runner->launch(steps[plan_.layout.group_of(number)])();
    });
    results.erase(results.begin(), results.end() - plan_.layout.ranks);  // Only the last stage's.
    halved_steps += results[0].was_halved ? 1 : 0;
    if (orders.report_load) take_counts(results[0], orders);
    // The server listens to a group's first rank. Its last must have come to the same answer.
    for (size_t group = 0; group < steps.size(); ++group) {
      if (steps[group].rows.empty()) continue;
      for (const StepRow& row : steps[group].rows) {
        std::ranges::copy(row.drafts, std::back_inserter(drafts[row.owner]));
      }
      schedulers[group].apply(results[group * ways + steps_++ % 2 * (ways - 1)], effects);
    }
    return true;
  }

  ExpertOrders next_orders() {
    ExpertOrders orders{.report_load = plan_.layout.counts_load};
    for (int64_t layer = 1; plan_.layout.moves_experts && layer < plan_.model.layer_count();
         ++layer) {
      balance::Placement experts = plan_.layout.placement_of(layer, plan_.model.moe->experts);
      for (int64_t slot = plan_.model.moe->experts; slot < std::ssize(experts); ++slot) {
        experts[slot] = static_cast<int32_t>(random_() % 4);
      }
      std::ranges::shuffle(experts, random_);
      orders.moves.push_back({layer, experts});
    }
    if (plan_.split.swaps_per_step > 0) orders.moves.push_back(swapped_last_layer());
    return orders;
  }

  // Each rank trades a resident expert for an offloaded one.
  LayerPlacement swapped_last_layer() {
    const ExpertSplit& split = plan_.split;
    balance::Placement experts =
        placement_.empty() ? plan_.layout.placement_of(0, plan_.model.moe->experts) : placement_;
    for (int64_t first = 0; first < std::ssize(experts); first += split.slots) {
      std::swap(experts[first + random_() % split.resident],
                experts[first + split.resident + random_() % split.offloaded()]);
    }
    return {plan_.model.layer_count() - 1, experts};
  }

  void take_counts(const StepResult& result, const ExpertOrders& orders) {
    if (placement_.empty()) placement_ = plan_.layout.placement_of(0, plan_.model.moe->experts);
    load_of_last_layer.resize(plan_.model.moe->experts);
    const auto counts = std::span(result.slot_tokens).last(placement_.size());
    for (size_t slot = 0; slot < counts.size(); ++slot)
      load_of_last_layer[placement_[slot]] += counts[slot];
    if (!orders.moves.empty()) placement_ = orders.moves.back().experts;
  }

  std::mt19937_64 random_{1};     // NOLINT(bugprone-random-generator-seed): the run must repeat.
  balance::Placement placement_;  // The last layer's.
  InProcessReplica meeting_;
  std::vector<Rank> ranks_;
  MemoryPlan plan_;
  int64_t steps_ = 0;
};

}  // namespace shoal
