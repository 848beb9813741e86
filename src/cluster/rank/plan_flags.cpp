#include "cluster/rank/plan_flags.h"

#include "base/error.h"
#include "base/split.h"
#include "base/trim.h"
#include "cluster/rank/cluster_flags.h"
#include "cluster/rank/options.h"
#include "flags/numbers.h"
#include "model/parallel/algorithm_flag.h"

namespace shoal {
namespace {

constexpr int64_t kMaxCount = 1 << 24;  // Of tokens in a step or a context, or of requests.
constexpr int64_t kMaxPageSize = 4096;
constexpr int64_t kMaxGraphBatch = 1 << 16;
constexpr double kMaxStateRatio = 1000;
constexpr int64_t kMaxDraftTokens = 16;
constexpr int64_t kMtpDraftTokens = 4;
constexpr int64_t kNgramDraftTokens = 12;

void choose_draft_model(FlagTable& flags, const std::string& algorithm, ModelOptions& model) {
  if (algorithm == "EAGLE3" && model.draft_path.empty()) {
    throw invalid("--speculative-algorithm EAGLE3 needs a draft model",
                  "add --speculative-draft-model-path");
  }
  if (algorithm == "EAGLE3") model.draft_method = DraftMethod::kEagle3;
  if (algorithm == "DSPARK") model.draft_method = DraftMethod::kDSpark;
  if (!model.draft_method && !model.draft_path.empty()) {
    flags.note(
        "ignoring --speculative-draft-model-path: only EAGLE3 and DSPARK load one, and NEXTN and "
        "EAGLE draft with the MTP layer of --model-path");
  }
}

}  // namespace

void declare_limit_flags(FlagTable& flags, PlanOptions& plan) {
  flags.section("Device", Sharing::kRanksAndNodes);
  flags.sets("enable-deterministic-inference", plan.deterministic,
             "give a request the same bits in any batch");
  flags.clears("disable-cuda-graph|disable-decode-cuda-graph", plan.graphs,
               "launch decode's kernels one by one, with no CUDA graph");
  flags
      .integer("cuda-graph-max-bs|cuda-graph-max-bs-decode=N", plan.graph_max_batch, 1,
               kMaxGraphBatch, "the largest batch that gets a CUDA graph")
      .by_default("512");
  flags
      .integer("cuda-graph-bs|cuda-graph-bs-decode+N", plan.graph_batches, 1, kMaxGraphBatch,
               "each batch size that gets a CUDA graph")
      .by_default("a series up to --cuda-graph-max-bs");

  flags.section("Memory and batches", Sharing::kRanksAndNodes);
  flags.sets("enable-return-routed-experts", plan.records_experts,
             "cache each token's experts, for requests that have return_routed_experts");
  flags.sets("enable-memory-saver", plan.memory_saver,
             "let /release_memory_occupation give back the memory of weights and caches");
  flags
      .integer("context-length|context=N", plan.context_length, 1, kMaxCount,
               "the most tokens in a prompt and its output together")
      .by_default("the model's");
  flags
      .sets("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", plan.allow_longer_context,
            "1 lets --context-length exceed the model's")
      .shared(Sharing::kNone);
  flags
      .real("mem-fraction-static=SHARE", plan.mem_fraction_static, 0, 1,
            "the most of a device's memory for weights and the KV cache")
      .by_default("the cache takes what is left");
  flags
      .integer("max-total-tokens=N", plan.max_total_tokens, 1, INT64_MAX,
               "the most tokens in a rank's KV cache")
      .by_default("GPU all that fit, CPU four contexts");
  flags
      .real("swa-full-tokens-ratio=SHARE", plan.window_ratio, 0, 1,
            "for a model with windowed layers, its window pages for each full page")
      .by_default("what running requests and their prefixes need, up to a quarter of KV's memory");
  flags.clears("disable-radix-cache", plan.prefix_cache,
               "do not reuse the KV cache of earlier prompts");
  flags
      .real("mamba-full-memory-ratio=X", plan.state_ratio, 0, kMaxStateRatio,
            "for a model with recurrent state, the memory of its slots and checkpoints over KV's")
      .by_default("up to 0.9, and on a CPU up to 2 GiB");
  flags
      .integer("max-mamba-cache-size=N", plan.max_states, 1, kMaxCount,
               "its slots and checkpoints together, divided among DP attention groups")
      .by_default("what --mamba-full-memory-ratio allows");
  auto& state_type = flags.keep<std::string>();
  flags
      .choice("mamba-ssm-dtype=TYPE", state_type, {"float32", "bfloat16", "float16"},
              "recurrent state is FP32 whichever is given")
      .by_default("float32")
      .shared(Sharing::kNone);
  flags.then([&] {
    if (state_type.empty() || state_type == "float32") return;
    flags.note(
        fmt::format("--mamba-ssm-dtype {} has no effect: recurrent state stays FP32", state_type));
  });
  flags
      .mapped("kv-cache-dtype=TYPE", plan.fp8_kv,
              {{"auto", false}, {"bf16", false}, {"bfloat16", false}, {"fp8_e4m3", true}},
              "the KV cache's number format")
      .refusing("fp8_e5m2 mxfp8 int8 nvfp4 fp4_e2m1 fp4_mx_block16 fp4_e4m3_block16",
                "that number format is not built");
  flags
      .integer("page-size|page=N", plan.page_size, 1, kMaxPageSize,
               "tokens in a page of the KV cache")
      .by_default("GPU 64, CPU 16, or the model's largest pooled group");
  flags
      .integer("max-running-requests=N", plan.max_running_requests, 1, kMaxCount,
               "the most requests that run at once, divided among DP attention groups")
      .by_default(
          "GPU 2048 a group, CPU 256 a group, or fewer where recurrent state needs the room");
  flags.integer("max-running-requests-cap=N", plan.running_requests_cap, 1, kMaxCount,
                "lower --max-running-requests to this, if it is higher");
  flags
      .integer("chunked-prefill-size=N", plan.chunked_prefill_size, -1, kMaxCount,
               "prompt tokens in a chunk, divided among DP attention groups; with -1, only "
               "--max-prefill-tokens applies")
      .by_default("GPU 8192, CPU 2048");
  flags.integer("max-prefill-tokens=N", plan.max_prefill_tokens, 1, kMaxCount,
                "the most prompt tokens in one step");
}

// A chain of n steps is n + 1 draft tokens, since SGLang counts the token that the drafts follow.
void declare_speculation_flags(FlagTable& flags, PlanOptions& plan, ModelOptions& model) {
  struct Asked {
    std::string algorithm;
    std::optional<int64_t> steps;
    std::optional<int64_t> tokens;
    std::optional<int64_t> block;
  };
  auto& asked = flags.keep<Asked>();
  flags.section("Speculation", Sharing::kRanksAndNodes);
  flags
      .choice("speculative-algorithm=NAME", asked.algorithm,
              {"NEXTN", "EAGLE", "NGRAM", "EAGLE3", "DSPARK"},
              "draft with the model's multi-token prediction layer, with NGRAM from repeats in the "
              "request, or with a draft model")
      .refusing("STANDALONE DFLASH DFLY UNO", "that drafter is not built");
  flags
      .text("speculative-draft-model-path|speculative-draft-model=PATH", model.draft_path,
            "the folder or the Hugging Face id of the draft model for EAGLE3 or DSPARK")
      .shared(Sharing::kRanks);
  flags.text("speculative-draft-model-revision=NAME", model.draft_revision,
             "the draft model's branch, tag or commit");
  flags
      .integer("speculative-dspark-block-size=N", asked.block, 1, kMaxDraftTokens - 1,
               "the tokens that DSPARK drafts at once")
      .by_default("the draft model's");
  flags
      .integer("speculative-num-steps=N", asked.steps, 1, kMaxDraftTokens - 1,
               "the most tokens to draft for a request in a step")
      .by_default("3, or 11 with NGRAM");
  flags
      .integer("speculative-num-draft-tokens=N", asked.tokens, 2, kMaxDraftTokens,
               "the drafted tokens and the one that they follow")
      .by_default("--speculative-num-steps plus 1");
  flags.then([&] {
    const auto& [algorithm, steps, tokens, block] = asked;
    choose_draft_model(flags, algorithm, model);
    if (algorithm.empty()) {
      if ((steps || tokens) && !flags.refused(&algorithm))
        flags.note("speculation's flags have no effect without --speculative-algorithm");
      return;
    }
    plan.mtp = algorithm != "NGRAM";
    if (algorithm == "DSPARK") {  // SGLang counts its one pass as one step.
      plan.draft_tokens = block ? *block + 1 : tokens.value_or(1);
      if (steps > 1) {
        flags.note(
            "--speculative-num-steps has no effect on DSPARK; use --speculative-dspark-block-size");
      }
      if (tokens && tokens != plan.draft_tokens) {
        throw invalid(fmt::format("a block of {} drafts is {} draft tokens, not {}", *block,
                                  plan.draft_tokens, *tokens),
                      "drop --speculative-num-draft-tokens");
      }
      return;
    }
    plan.draft_tokens = steps && (plan.mtp || !tokens)
                            ? *steps + 1
                            : tokens.value_or(plan.mtp ? kMtpDraftTokens : kNgramDraftTokens);
    if (tokens && tokens != plan.draft_tokens) {
      flags.note(
          fmt::format("--speculative-num-draft-tokens {} is served as {}, one more than "
                      "--speculative-num-steps",
                      *tokens, plan.draft_tokens));
    }
  });
}

namespace {

std::vector<int64_t> parse_layer_counts(const std::string& source, std::string_view text) {
  std::vector<int64_t> counts;
  for (const std::string_view count : split(text, ','))
    counts.push_back(parse_integer(source, std::string(trimmed(count)), 1, INT32_MAX));
  return counts;
}

void declare_stage_flags(FlagTable& flags, LayoutOptions& layout) {
  flags.integer("pp-size|pp|pipeline-parallel-size=N", layout.pp, 1, kMaxRanks,
                "pipeline stages, each with a range of layers and --tp-size ranks");
  auto& counts = flags.keep<std::string>();
  flags.text("SGLANG_PP_LAYER_PARTITION", counts, "each stage's number of layers, with commas")
      .by_default("balanced by cost")
      .checked([&](const std::string& source) {
        layout.stage_layers = parse_layer_counts(source, counts);
      });
}

// It needs the groups to be known.
void declare_context_flags(FlagTable& flags, LayoutOptions& layout) {
  struct Asked {
    bool shares_prefill = false;
    bool splits_kv = false;
  };
  auto& asked = flags.keep<Asked>();
  flags.section("Layout", Sharing::kRanksAndNodes);
  flags.integer(
      "attn-cp-size|attention-context-parallel-size=N", layout.cp, 1, kMaxRanks,
      "ranks of an attention group that have the same heads, and share a prefill's tokens");
  flags.sets(
      "enable-prefill-cp|enable-prefill-context-parallel|enable-dsa-prefill-context-parallel|"
      "enable-nsa-prefill-context-parallel",
      asked.shares_prefill, "without --attn-cp-size, all of a group's ranks share them");
  flags.integer("dcp-size|decode-context-parallel-size=N", layout.kv_ways, 1, kMaxRanks,
                "ranks of an attention group that each hold different layers' KV");
  flags.sets("enable-kv-cache-sharding|enable-dsa-cache-layer-split", asked.splits_kv,
             "without --dcp-size, split KV over the ranks that share a prefill, or else over the "
             "whole group");
  flags.then([&] {
    const int64_t group = std::max<int64_t>(layout.tp / (layout.dp_attention ? layout.dp : 1), 1);
    if (asked.shares_prefill && layout.cp == 1) layout.cp = group;
    if (asked.splits_kv && layout.kv_ways == 1) layout.kv_ways = layout.cp > 1 ? layout.cp : group;
    if (group == 1 && (asked.shares_prefill || asked.splits_kv))
      flags.note("context parallelism has no effect, since an attention group has one rank");
  });
}

}  // namespace

void declare_layout_flags(FlagTable& flags, LayoutOptions& layout, LayoutWishes& wishes) {
  struct Asked {
    int64_t dp = 1;
    int64_t attention_dp = 1;
    bool dp_attention = false;
    bool whole_experts = false;
    bool all_to_all = false;
    bool is_elastic = false;
  };
  auto& asked = flags.keep<Asked>();
  // `shoal plan` searches for a layout only if no flag of this section is given.
  const FlagSection section = flags.section("Layout", Sharing::kRanksAndNodes);
  flags
      .integer("tp-size|tp|tensor-parallel-size=N", layout.tp, 1, kMaxRanks,
               "ranks that share one copy of the model, or of a pipeline stage")
      .by_default("1; on a CPU with no layout, up to one for each NUMA node");
  declare_stage_flags(flags, layout);
  flags.integer("dp-size|dp|data-parallel-size=N", asked.dp, 1, kMaxRanks,
                "copies of the model or, with --enable-dp-attention, attention groups in one copy");
  flags.integer("attn-dp-size|attention-data-parallel-size=N", asked.attention_dp, 1, kMaxRanks,
                "split the --tp-size ranks into this many attention groups, each with its own "
                "requests and KV cache");
  flags.sets("enable-dp-attention", asked.dp_attention,
             "the older way to ask for attention groups, with --dp-size as their number");
  flags.sets("enable-dp-lm-head", layout.dp_lm_head,
             "split the output head only within an attention group");
  flags
      .mapped("moe-dense-tp-size=1", layout.replicate_dense, {{"1", true}},
              "give each rank the whole of every dense FFN")
      .by_default("--tp-size")
      .type = FieldType::kInteger;
  flags.integer("ep-size|ep|expert-parallel-size=N", layout.ep, 1, kMaxRanks,
                "groups that the experts are divided among; each expert is split over tp/ep ranks");
  flags.sets("enable-ep-moe", asked.whole_experts,
             "the older way to make --ep-size equal --tp-size");
  flags
      .mapped("moe-a2a-backend=NAME", asked.all_to_all,
              {{"none", false},
               {"deepep", true},
               {"mooncake", true},
               {"nixl", true},
               {"deepep_v2", true},
               {"mori", true},
               {"pplx", true},
               {"megamoe", true},
               {"flashinfer", true},
               {"flashinfer_nvlink_one_sided", true},
               {"flashinfer_megamoe", true}},
              "any but none sends tokens to experts by Shoal's own all-to-all, and makes "
              "--ep-size equal --tp-size")
      .refusing("ascend_fuseep ascend_ops ascend_tp", "it is for Ascend's hardware");
  flags.sets("enable-deepep-moe", asked.all_to_all,
             "the older way to say --moe-a2a-backend deepep");
  flags.integer("ep-num-redundant-experts=N", layout.redundant_experts, 0, kMaxRanks,
                "more expert slots, for copies of busy experts");

  flags.section("Experts", Sharing::kRanksAndNodes);
  flags.mapped("deepep-mode=MODE", wishes.all_to_all,
               {{"normal", ExpertExchange::kNormal},
                {"low_latency", ExpertExchange::kLowLatency},
                {"auto", ExpertExchange::kAuto}},
               "the kind of all-to-all; auto is normal for prefill and low_latency for decode");
  flags
      .integer("max-lost-ranks=N", layout.lost_ranks, 1, kMaxRanks,
               "keep enough expert slots to lose this many ranks, and regroup when ranks are lost; "
               "it implies --moe-dense-tp-size 1 and --enable-dp-lm-head")
      .by_default("a lost rank ends its replica");
  flags.mapped("elastic-ep-backend=NAME", asked.is_elastic,
               {{"none", false}, {"mooncake", true}, {"nixl", true}},
               "any but none means --max-lost-ranks 1, unless that is given");
  flags.then([&, section] {
    wishes.is_given = flags.first_given(section) != nullptr;
    if (asked.all_to_all) layout.exchange = wishes.all_to_all;
    if (asked.all_to_all || asked.whole_experts) layout.ep = layout.tp;
    const bool has_groups = asked.attention_dp > 1;
    layout.dp = has_groups ? asked.attention_dp : asked.dp;
    layout.dp_attention = has_groups || asked.dp_attention;
    if (asked.dp_attention && !has_groups) layout.groups_flag = "--dp-size";
    if (asked.is_elastic && !layout.lost_ranks) layout.lost_ranks = 1;
    if (layout.lost_ranks && layout.dp_attention) layout.replicate_dense = layout.dp_lm_head = true;
    if (layout.dp == 1) layout.dp_lm_head = false;  // One group's head is the whole layout's.
    if (has_groups && asked.dp > 1) {
      throw invalid(fmt::format("--attn-dp-size {} cannot be combined with --dp-size {}",
                                asked.attention_dp, asked.dp),
                    "drop --dp-size; for replicas, start one server for each");
    }
  });
  declare_context_flags(flags, layout);
}

void declare_expert_flags(FlagTable& flags, PlanOptions& plan, BalancingOptions& balancing) {
  struct Asked {
    std::string recorder;
    std::string dump_folder = "/tmp";
    bool metrics = false;
    bool overlap = false;
    int64_t overlap_tokens = 64;
  };
  auto& asked = flags.keep<Asked>();
  ExpertOptions& experts = plan.experts;
  flags.section("Experts", Sharing::kRanksAndNodes);
  flags.integer("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", plan.dispatch_tokens, 1,
                kMaxCount, "tokens that a rank sends in one round of the low-latency all-to-all");
  flags.sets("enable-two-batch-overlap", asked.overlap,
             "compute one half of a step while the other half's tokens travel to experts");
  flags.integer("tbo-min-tokens=N", asked.overlap_tokens, 1, INT32_MAX,
                "halve a step only if a rank has this many tokens");
  flags.sets("enable-eplb", experts.rebalance,
             "move experts between ranks while serving, to even out the ranks' load");
  declare_balancing_algorithm(flags, balancing.algorithm);
  flags.integer("eplb-rebalance-num-iterations=N", balancing.period, 1, INT64_MAX,
                "steps from one rebalance to the next");
  flags.integer("eplb-rebalance-layers-per-chunk=N", balancing.layers_per_step, 1, INT32_MAX,
                "layers whose experts move after one step");
  flags.real("eplb-min-rebalancing-utilization-threshold=SHARE", balancing.good_enough, 0, 1,
             "leave a layer alone if its ranks' mean load is at least this share of the largest");
  flags
      .mapped("ep-dispatch-algorithm=NAME", experts.spread_tokens,
              {{"static", false}, {"dynamic", true}},
              "pick among an expert's copies once for each rank, or for each token")
      .refusing("lp fake", "that way to pick is not built");
  flags
      .text("init-expert-location=FILE", balancing.first_placement,
            "place experts at start-up from a recorder's dump, or from JSON")
      .by_default("trivial")
      .shared(Sharing::kRanks);
  flags
      .choice("expert-distribution-recorder-mode=MODE", asked.recorder, {"stat", "stat_approx"},
              "count each expert's tokens, for /dump_expert_distribution_record")
      .refusing("per_pass per_token", "loads are summed as they come");
  flags
      .text("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR", asked.dump_folder,
            "the folder for the expert recorder's dumps")
      .shared(Sharing::kNone);
  flags.sets("enable-expert-distribution-metrics", asked.metrics,
             "count each expert's tokens, for /metrics");
  flags.then([&] {
    if (asked.overlap && plan.layout.exchange == ExpertExchange::kGather) {
      throw invalid("--enable-two-batch-overlap needs an all-to-all exchange to overlap with",
                    "add --moe-a2a-backend deepep, or drop the flag");
    }
    if (asked.overlap) experts.overlap_tokens = asked.overlap_tokens;
    const bool has_recorder = !asked.recorder.empty() || experts.rebalance;
    experts.count_load = has_recorder || asked.metrics;
    if (has_recorder) balancing.dump_folder = asked.dump_folder;
    if (balancing.first_placement == "trivial") balancing.first_placement.reset();
  });
}

std::string layout_flags(const LayoutOptions& layout) {
  std::string flags = fmt::format("--tp-size {}", layout.tp);
  const auto add = [&](bool wanted, const std::string& flag) { flags += wanted ? " " + flag : ""; };
  const bool gathers = layout.exchange == ExpertExchange::kGather;
  add(layout.pp > 1, fmt::format("--pp-size {}", layout.pp));
  add(layout.cp > 1, fmt::format("--attn-cp-size {}", layout.cp));
  add(layout.kv_ways > 1, fmt::format("--dcp-size {}", layout.kv_ways));
  add(layout.dp > 1, fmt::format("--{}dp-size {}", layout.dp_attention ? "attn-" : "", layout.dp));
  add(layout.dp_lm_head, "--enable-dp-lm-head");
  add(layout.replicate_dense, "--moe-dense-tp-size 1");
  add(gathers && layout.ep > 1, fmt::format("--ep-size {}", layout.ep));
  add(!gathers, "--moe-a2a-backend deepep");
  add(layout.redundant_experts > 0,
      fmt::format("--ep-num-redundant-experts {}", layout.redundant_experts));
  add(layout.nodes > 1,
      fmt::format("--nnodes {} --node-rank $NODE_RANK --dist-init-addr $LEADER:5000",
                  layout.nodes));
  return flags;
}

}  // namespace shoal
