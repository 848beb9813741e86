#include "cluster/rank/options.h"

#include "base/error.h"
#include "cluster/rank/adapter_flags.h"
#include "cluster/rank/model_files.h"
#include "cluster/rank/offload_flags.h"
#include "cluster/rank/tier_flags.h"
#include "compute/registry/host_side.h"
#include "flags/log_flag.h"
#include "net/http/server_flags.h"

namespace shoal {
namespace {

constexpr double kGpuStepSeconds = 300;
constexpr double kCpuStepSeconds = 3600;
constexpr double kHostRoundSeconds = 60;

void declare_hub_variables(FlagTable& flags, ModelOptions& model) {
  flags.section("Environment");
  flags.text("HOME", model.home, "what ~/ stands for in a model's path").unlisted();
  flags.text(kCommitVariable, model.node_commit, "the commit that a rank's node has found")
      .unlisted();
  flags.describe("HF_HOME", "huggingface_hub's folder, which holds its cache and its token");
  flags.describe("HF_HUB_CACHE", "the download cache, unless --download-dir is given");
  flags.describe("HF_TOKEN", "the token for private and gated models");
  flags.describe("HF_ENDPOINT", "another hub to download from");
  flags.describe("HF_HUB_OFFLINE", "1 downloads nothing, and uses the cache");
}

}  // namespace

void declare_model_flags(FlagTable& flags, ModelOptions& model) {
  model.commits = std::make_shared<HubCommits>();
  flags.section("Model", Sharing::kRanksAndNodes);
  flags
      .text("model-path|model=PATH", model.path,
            "the model's folder or GGUF file, or its Hugging Face id, as in OWNER/NAME or "
            "OWNER/NAME:Q4_K_M; required")
      .shared(Sharing::kRanks)
      .bare();
  flags.text("revision=NAME", model.revision, "the branch, tag or commit to download");
  flags.text("download-dir=PATH", model.download_dir, "where downloads are kept")
      .by_default("the Hugging Face cache")
      .shared(Sharing::kRanks);
  flags
      .choice("load-format=FORMAT", model.load_format,
              {"auto", "safetensors", "gguf", "dummy", "fastsafetensors", "instanttensor",
               "runai_streamer", "layered"},
              "how to get weights; dummy makes random ones, auto prefers safetensors to GGUF, and "
              "those after dummy all read safetensors")
      .refusing(
          "pt npcache sharded_state presharded expert_pack bitsandbytes mistral flash_rl "
          "remote remote_instance private",
          "weights are read only from a model's safetensors or GGUF files")
      .checked([&](const std::string& source) {
        const std::string& format = model.load_format;
        if (format == "auto" || format == "safetensors" || format == "gguf" || format == "dummy")
          return;
        flags.note(
            fmt::format("{} {} is served by Shoal's own reader of safetensors", source, format));
      });
  flags
      .integer("weight-loader-prefetch-num-threads=N", model.parallel_reads, 1, 1024,
               "reads of weights that a node has in flight")
      .shared(Sharing::kRanks);
  flags.text("json-model-override-args=JSON", model.overrides,
             "keys that replace those of config.json; RoPE's settings are merged");
  flags
      .choice("quantization=FORMAT", model.quantization,
              {"fp8", "w8a8_int8", "int4", "compressed-tensors", "modelopt", "modelopt_fp4",
               "modelopt_fp8", "mxfp4", "w4afp8", "w8a8_fp8", "gguf"},
              "w8a8_int8, int4 and, from BF16, fp8 convert weights as they load, and the others "
              "must match the checkpoint")
      .refusing(
          "awq awq_marlin gptq gptq_marlin marlin moe_wna16 bitsandbytes modelopt_mixed "
          "nvfp4_online petit_nvfp4 mxfp8 mxfp_w4a8 auto-round auto-round-int8 modelslim quark "
          "quark_int4fp8_moe quark_mxfp4 mlx_q4 mlx_q8 unquant humming",
          "that weight format is not built")
      .by_default("the checkpoint's");
  flags
      .text("tokenizer-path=PATH", model.tokenizer_path,
            "the tokenizer's folder or GGUF file, or its Hugging Face id")
      .by_default("--model-path")
      .shared(Sharing::kRanks);
  flags.sets("skip-tokenizer-init", model.skip_tokenizer,
             "load no tokenizer, and take and give only token ids");
  flags.text("chat-template=FILE", model.chat_template, "a Jinja template, or JSON that holds one")
      .by_default("the model's")
      .shared(Sharing::kRanks);
  declare_hub_variables(flags, model);
  flags.then([&] {
    if (model.path.empty()) {
      throw invalid("no model was given", "add --model-path with a folder or a Hugging Face id");
    }
    if (!flags.given(&model.tokenizer_path)) model.tokenizer_path = model.path;
  });
}

void declare_rank_flags(FlagTable& flags, Options& options) {
  declare_device_flags(flags, options.device);
  declare_node_flags(flags, options.cluster, options.plan.layout.nodes);
  flags.section("Device", Sharing::kRanks);
  flags
      .real("watchdog-timeout=SECONDS", options.watchdog_seconds, 0.001, 1e9,
            "exit if one step, or one check, takes longer")
      .by_default("GPU 300, CPU or offloaded experts 3600");
  flags.section("Logging", Sharing::kRanks);
  declare_log_level(flags, options.log_level);
}

void declare_serving_rank_flags(FlagTable& flags, Options& options) {
  declare_rank_flags(flags, options);
  declare_serving_node_flags(flags, options.cluster, options.plan);
  declare_serving_device_flags(flags, options.device);
  declare_limit_flags(flags, options.plan);
  http::declare_request_memory(flags, options.request_memory_bytes);
  declare_tier_flags(flags, options.plan.tiers);
  declare_layout_flags(flags, options.plan.layout, options.layout_wishes);
  declare_expert_flags(flags, options.plan, options.balancing);
  declare_offload_flags(flags, options);
  declare_speculation_flags(flags, options.plan, options.model);
  declare_adapter_flags(flags, options);
  declare_transfer_flags(flags, options.transfer, options.plan.role, options.cluster);
  flags.then([&] {
    const int64_t given = std::ssize(options.device.numa_nodes);
    const int64_t needed = options.plan.layout.node_ranks();
    if (given == 0 || given >= needed || options.cluster.in_process) return;
    throw invalid(fmt::format("--numa-node has {} of the {} numbers that it needs", given, needed),
                  "give one for each rank on this node");
  });
}

BackEnd local_back_end(const Options& options, int64_t node_rank, spdlog::logger& log) {
  const int64_t node_ranks = options.plan.layout.node_ranks();
  DeviceOptions device = options.device;
  const bool in_process = options.cluster.in_process;
  if (in_process) {
    device.numa_nodes.clear();  // Ranks that are threads share one device, and are not pinned.
  } else {
    device.first_gpu += static_cast<int>(node_rank) * device.gpu_step;
  }
  BackEnd back_end = choose_back_end(device, node_ranks, log);
  if (int64_t& memory = back_end.hardware.memory_bytes; !back_end.hardware.gpu) {
    memory = std::max<int64_t>(memory - options.request_memory_bytes, 0);
  }
  if (back_end.hardware.gpu) {
    add_host_side(back_end, device, node_rank, node_ranks);
    back_end.hardware.host.memory_bytes = available_memory_bytes() - options.request_memory_bytes;
  }
  if (!in_process) return back_end;
  if (back_end.hardware.gpu) back_end.hardware.memory_bytes /= node_ranks;
  back_end.hardware.process_ranks = node_ranks;
  if (node_ranks > 1) back_end.free_bytes = nullptr;
  return back_end;
}

double step_limit_seconds(const Options& options, const std::string& device) {
  const bool on_gpu_alone = device == "cuda" && !options.plan.offload.is_wanted();
  return options.watchdog_seconds.value_or(on_gpu_alone ? kGpuStepSeconds : kCpuStepSeconds);
}

// It ends before the watchdog does, whose message says less.
double host_round_seconds(const Options& options) {
  return options.watchdog_seconds ? *options.watchdog_seconds / 2 : kHostRoundSeconds;
}

}  // namespace shoal
