#include "model/plan/plan.h"

#include <gmock/gmock.h>

#include <random>

#include "base/arithmetic.h"
#include "compute/cpu/cpu_sizing.h"
#include "compute/cuda/cuda_sizing.h"
#include "model/decoder/model_weights.h"
#include "model/families/families.h"

namespace shoal {
namespace {

// Counts a rank's parameters, without the MTP layer.
class ParameterCounter final : public WeightSupplier {
 public:
  int64_t count = 0;

  Vector vector(const std::vector<TensorName>& /*parts*/, int64_t size,
                const Adjust& /*adjust*/) override {
    count += size;
    return {};
  }
  View<const int32_t, 1> ids(const std::optional<TensorName>& /*name*/, int64_t size,
                             const Adjust& /*adjust*/) override {
    count += size;
    return {};
  }
  NgramTable table(const TensorName& name, int64_t /*vocab*/) override {
    count += name.rows * name.columns;
    return {};
  }
  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& /*parts*/,
                                 const MatrixShape& shape) override {
    count += shape.rows() * shape.columns;
    return nullptr;
  }
  std::unique_ptr<Ffns> ffns(const FfnName& /*name*/, const FfnShape& shape) override {
    count += 3 * shape.count * shape.hidden * shape.width;
    return nullptr;
  }
  std::unique_ptr<MlaUp> mla_up(const TensorName& /*name*/, const MlaUpShape& shape) override {
    count += shape.heads * (shape.nope + shape.value) * shape.latent;
    return nullptr;
  }
};

int64_t parameters(const ModelConfig& model, const Layout& layout) {
  ParameterCounter counter;
  declare_weights(model, layout, false, counter);
  return counter.count;
}

constexpr const char* kV3 = R"({
  "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61,
  "num_attention_heads": 128, "intermediate_size": 18432, "max_position_embeddings": 163840,
  "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
  "moe_intermediate_size": 2048, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
  "num_nextn_predict_layers": 1,
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";
constexpr const char* kKimi = R"({"model_type": "kimi_k2", "vocab_size": 163840, "n_group": 1,
  "topk_group": 1, "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384})";
constexpr const char* kV2Lite = R"({"model_type": "deepseek_v2", "vocab_size": 102400,
  "hidden_size": 2048, "num_hidden_layers": 27, "num_attention_heads": 16, "q_lora_rank": null,
  "intermediate_size": 10944, "first_k_dense_replace": 1, "n_routed_experts": 64,
  "n_shared_experts": 2, "moe_intermediate_size": 1408, "num_experts_per_tok": 6,
  "quantization_config": null})";
constexpr const char* kV32 =
    R"({"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048})";
constexpr const char* kQwen = R"({"model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128,
  "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_hidden_layers": 48,
  "moe_intermediate_size": 768, "quantization_config": null})";
constexpr const char* kV4 = R"({"model_type": "deepseek_v4", "hidden_size": 4096, "head_dim": 512,
  "num_hidden_layers": 9, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 4], "o_groups": 8,
  "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
  "num_attention_heads": 64, "expert_dtype": "fp4"})";
constexpr const char* kQwen35 = R"({"model_type": "qwen3_5_moe", "hidden_size": 4096,
  "num_hidden_layers": 60, "full_attention_interval": 4, "head_dim": 256, "num_attention_heads": 32,
  "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 64,
  "linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 512,
  "num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
  "mtp_num_hidden_layers": 1})";

TEST(MemoryPlan, DeclaresThePublishedNumberOfParameters) {
  for (const auto& [overrides, published] :
       {std::pair{"{}", 671'026'419'200}, {kKimi, 1'026'408'232'448}, {kV2Lite, 15'706'484'224}}) {
    const ModelConfig model = parse_model_config(kV3, overrides);
    EXPECT_EQ(parameters(model, make_layout(model, {})), published);

    const MemoryPlan plan = make_plan(model, {}, {true, 4096 * kGiB}, CudaSizing());
    const auto bytes = static_cast<double>(published * bits_of(model.quantization.stored)) / 8;
    EXPECT_NEAR(static_cast<double>(plan.bytes.weights) / bytes, 1.005, 0.005);
  }
}

TEST(MemoryPlan, CountsThePublishedCacheBytesPerToken) {
  const auto bytes = [](const char* overrides, bool fp8_kv) {
    return make_plan(parse_model_config(kV3, overrides), {.fp8_kv = fp8_kv}, {true, 4096 * kGiB},
                     CudaSizing())
        .kv_bytes_per_token;
  };
  EXPECT_EQ(bytes("{}", false), 70'272);
  EXPECT_EQ(bytes(kV2Lite, false), 31'104);
  EXPECT_EQ(bytes(kV32, true), 48'068);
  EXPECT_EQ(bytes(kQwen, false), 98'304);
}

TEST(MemoryPlan, GivesACpuFourContextsOfKvOrWhatFits) {
  const ModelConfig model = parse_model_config(kV3, kV2Lite);
  const auto tokens = [&](int64_t gib, int64_t replicas) {
    return make_plan(model, {.layout = {.dp = replicas}}, {false, gib * kGiB}, CpuSizing(2))
        .kv_tokens();
  };
  EXPECT_EQ(tokens(100, 1), 4 * 163'840);
  EXPECT_LT(tokens(40, 1), 4 * 163'840);
  EXPECT_EQ(tokens(80, 2), tokens(40, 1));  // A node's ranks share its memory.
}

TEST(MemoryPlan, GivesWindowsMemoryByRequestsAndNotByContext) {
  const auto plan_with = [](int64_t requests, int64_t context, std::optional<double> ratio = {}) {
    return make_plan(
        parse_model_config(kV3, kV4),
        {.context_length = context, .max_running_requests = requests, .window_ratio = ratio},
        {true, 139 * kGiB}, CudaSizing());
  };
  const MemoryPlan plan = plan_with(32, 4096);
  EXPECT_GE(plan.windowed_requests(), 32);
  EXPECT_EQ(plan_with(32, 160'000).window_pages, plan.window_pages);
  EXPECT_GT(plan_with(64, 4096).window_pages, plan.window_pages);
  // Four layers pool fours, with an index key and its scale, and three pool 128 tokens.
  EXPECT_EQ(plan.kv_bytes_per_token, 4 * (1024 + 128 + 4) / 4 + 3 * 1024 / 128);
  const MemoryPlan tenth = plan_with(32, 4096, 0.1);
  EXPECT_NEAR(tenth.window_pages, tenth.kv_pages / 10.0, 3);
}

TEST(MemoryPlan, RefusesAnAllToAllToExpertsOfWhichOnlySomeTakeFp8Rows) {
  ModelConfig model = parse_model_config(kV3);
  model.quantization.exceptions.emplace_back("model.layers.7.mlp");
  const auto plan_with = [&](ExpertExchange exchange) {
    return make_plan(model, {.layout = {.tp = 8, .ep = 8, .exchange = exchange}},
                     {true, 4096 * kGiB}, CudaSizing());
  };
  EXPECT_EQ(plan_with(ExpertExchange::kGather).workload.moe.size(), 2);
  EXPECT_THAT(
      [&] { plan_with(ExpertExchange::kAuto); },
      testing::ThrowsMessage<Error>(testing::HasSubstr("only some layers have FP8 experts")));
}

class RandomFlags {
 public:
  explicit RandomFlags(uint64_t seed) : random_(seed) {}

  template <class T>
  T any(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  std::optional<int64_t> maybe(int64_t most) {
    if (any({true, false})) return std::nullopt;
    return 1 + static_cast<int64_t>(random_() % (1 + random_() % most));
  }

  PlanOptions options() {
    const int64_t tp = any({1, 2, 3, 4, 8, 16, 32, 96});
    const bool dp_attention = any({true, false});
    return {.layout = {.tp = tp,
                       .dp = any<int64_t>({1, 2, tp}),
                       .ep = any<int64_t>({1, 2, tp}),
                       .nodes = any<int64_t>({1, 1, ceil_div(tp, 8)}),
                       .dp_attention = dp_attention,
                       .dp_lm_head = dp_attention && any({true, false}),
                       .replicate_dense = any({true, false}),
                       .exchange = static_cast<ExpertExchange>(any({0, 0, 1, 2, 3})),
                       .redundant_experts = any({0, 0, 32, 96})},
            .role = static_cast<Role>(any({0, 1, 2})),
            .context_length = maybe(160'000),
            .max_total_tokens = maybe(3'000'000),
            .max_running_requests = maybe(50'000),
            .chunked_prefill_size = maybe(70'000),
            .page_size = any<std::optional<int64_t>>({{}, {}, 1, 256}),
            .mem_fraction_static = any<std::optional<double>>({{}, {}, 0.5, 0.85, 1.0}),
            .window_ratio = any<std::optional<double>>({{}, {}, 0.001, 1.0}),
            .max_states = maybe(20'000),
            .state_ratio = any<std::optional<double>>({{}, {}, 0.0, 0.2, 1000.0}),
            .graph_max_batch = maybe(1024),
            .dispatch_tokens = any({1, 128, 480}),
            .fp8_kv = any({true, false}),
            .mtp = any({true, false}),
            .draft_tokens = any({1, 4}),
            .experts = {.rebalance = any({true, false})}};
  }

 private:
  std::mt19937_64 random_;
};

void expect_sound(const MemoryPlan& plan, const PlanOptions& options) {
  const RankBytes& bytes = plan.bytes;
  const StepLimits& limits = plan.limits;
  EXPECT_LE(bytes.total(), plan.rank_memory_bytes);
  EXPECT_LE(static_cast<double>(bytes.weights + bytes.kv + bytes.state),
            options.mem_fraction_static.value_or(1) * static_cast<double>(plan.rank_memory_bytes));
  EXPECT_GT(plan.kv_tokens(), 0);
  EXPECT_LE(plan.kv_tokens(), options.max_total_tokens.value_or(INT64_MAX));
  EXPECT_GE(bytes.kv, (plan.kv_tokens() + limits.page_size) * plan.kv_bytes_per_token +
                          plan.window_pages * plan.window_page_bytes);
  EXPECT_GE(bytes.state,
            (plan.slots() + 1) * plan.slot_bytes + plan.checkpoints * plan.checkpoint_bytes);
  EXPECT_LE(plan.slots() + plan.checkpoints, options.max_states.value_or(INT64_MAX));
  EXPECT_GE(plan.window_pages, limits.least_window_pages());
  EXPECT_GE(parameters(plan.model, plan.layout) * plan.layout.ranks,
            parameters(plan.model, make_layout(plan.model, {})));

  // The largest step that a scheduler forms, and the largest graph.
  EXPECT_GE(limits.tokens, limits.prefill_tokens + limits.requests * options.draft_tokens);

  for (const int64_t batch : limits.graph_batches) {
    EXPECT_LE(batch, limits.requests);
    EXPECT_LE(batch * options.draft_tokens, std::min(limits.absorbed_tokens, limits.logit_rows));
  }
  for (const int64_t tokens : limits.verify_batches) {
    EXPECT_LE(tokens, std::min({limits.logit_rows, limits.sequences, limits.draws()}));
  }
}

MemoryPlan hybrid_plan(PlanOptions options, const Hardware& hardware = {true, 139 * kGiB}) {
  const ModelConfig model = parse_model_config(kV3, kQwen35);
  options.layout = {.tp = 8};
  return hardware.gpu ? make_plan(model, options, hardware, CudaSizing())
                      : make_plan(model, options, hardware, CpuSizing(8));
}

double state_over_kv(const MemoryPlan& plan) {
  return static_cast<double>(plan.bytes.state) / static_cast<double>(plan.bytes.kv);
}

TEST(MemoryPlan, RecurrentStateTakesItsShareAndLimitsTheRequests) {
  const MemoryPlan usual = hybrid_plan({});
  // The published 180 MiB, and three inputs of each convolution's 12,288 channels.
  EXPECT_EQ(8 * usual.checkpoint_bytes, 180 * kMiB + int64_t{45} * 3 * 12'288 * 4);
  EXPECT_NEAR(state_over_kv(usual), 0.9, 0.01);
  EXPECT_NEAR(usual.checkpoints, 2.0 * usual.slots(), 4);
  EXPECT_NEAR(state_over_kv(hybrid_plan({.state_ratio = 0.2})), 0.2, 0.01);
  EXPECT_EQ(hybrid_plan({.max_running_requests = 8}).checkpoints, 256);
  EXPECT_LE(hybrid_plan({}, {false, 2000 * kGiB}).bytes.state, 2 * kGiB);
  for (const PlanOptions& uncached :
       {PlanOptions{.prefix_cache = false}, {.role = Role::kDecode}}) {
    const MemoryPlan plan = hybrid_plan(uncached);
    EXPECT_EQ(plan.checkpoints, 0);
    EXPECT_GT(plan.slots(), 2 * usual.slots());
  }

  const MemoryPlan counted = hybrid_plan({.max_states = 300});
  EXPECT_EQ(std::pair(counted.slots(), counted.checkpoints), std::pair(100L, 200L));
  const MemoryPlan crowded = hybrid_plan({.max_running_requests = 256, .max_states = 300});
  EXPECT_EQ(std::pair(crowded.slots(), crowded.checkpoints), std::pair(150L, 150L));
  EXPECT_THAT(crowded.warnings, testing::Contains(testing::HasSubstr("150 of 256 requests")));
}

TEST(MemoryPlan, MoreStatesThanFitAreRefusedWithTheMostThatDo) {
  for (const auto flag : {&PlanOptions::max_running_requests, &PlanOptions::max_states}) {
    const auto remedy_for = [&](int64_t count) -> std::string {
      PlanOptions options;
      options.*flag = count;
      try {
        hybrid_plan(options);
        return "";
      } catch (const DoesNotFit& error) {
        return error.remedy();
      }
    };
    const std::string remedy = remedy_for(9000);
    const int64_t most = std::stoll(remedy.substr(remedy.find_first_of("123456789")));
    EXPECT_EQ(remedy_for(most), "");
    EXPECT_EQ(remedy_for(most + 1), remedy);
  }
}

TEST(MemoryPlan, EitherFitsOrIsRefusedWithARemedy) {
  int accepted = 0;
  int refused = 0;
  for (uint64_t seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomFlags random(seed);
    ModelConfig model =
        parse_model_config(kV3, random.any({"{}", kKimi, kV2Lite, kV32, kQwen, kV4, kQwen35}));
    model.layers.resize(random.any<int64_t>({4, 9, model.layer_count()}));
    const PlanOptions options = random.options();
    const Hardware hardware{random.any({true, true, false}),
                            random.any({24, 79, 139, 2000}) * kGiB};
    try {
      expect_sound(hardware.gpu ? make_plan(model, options, hardware, CudaSizing())
                                : make_plan(model, options, hardware, CpuSizing(8)),
                   options);
      ++accepted;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInvalid);
      EXPECT_NE(error.remedy(), "") << error.what();
      ++refused;
    }
  }
  EXPECT_GT(std::min(accepted, refused), 200);
}

}  // namespace
}  // namespace shoal
