#include "model/plan/plan_report.h"

#include <fmt/ranges.h>

#include <array>

#include "base/arithmetic.h"
#include "base/units.h"
#include "model/parallel/regrouping.h"
#include "model/plan/size_kv.h"

namespace shoal {
namespace {

constexpr int64_t kBarWidth = 72;

struct MemoryPart {
  const char* name;
  char mark;
  int64_t bytes;
};

std::vector<MemoryPart> memory_parts(const MemoryPlan& plan) {
  const RankBytes& bytes = plan.bytes;
  std::vector<MemoryPart> parts{{"weights", 'W', bytes.weights},
                                {"KV", 'K', bytes.kv},
                                {"workspaces", 'S', bytes.workspace},
                                {"exchange buffers", 'X', bytes.exchange},
                                {"library reserve", 'R', bytes.reserve},
                                {"free", '.', plan.rank_memory_bytes - bytes.total()}};
  if (bytes.state > 0) parts.insert(parts.begin() + 2, {"recurrent state", 'T', bytes.state});
  if (bytes.adapters > 0) parts.insert(parts.begin() + 1, {"LoRA adapters", 'L', bytes.adapters});
  return parts;
}

std::string count_of(int64_t count, const char* noun) {
  return fmt::format("{} {}{}", grouped(count), noun, count == 1 ? "" : "s");
}

std::string split_text(int64_t ways) {
  return ways == 1 ? "whole" : fmt::format("split {} ways", ways);
}

const char* exchange_name(ExpertExchange exchange) {
  constexpr std::array kNames{"gather", "normal", "low_latency", "auto"};
  return kNames.at(static_cast<size_t>(exchange));
}

std::vector<int64_t> stage_layers(const MemoryPlan& plan) {
  std::vector<int64_t> counts(plan.layout.stages);
  for (int64_t stage = 0; stage < plan.layout.stages; ++stage)
    counts[stage] = plan.layout.layers_of(stage, plan.model).count;
  return counts;
}

std::string context_text(const Layout& layout) {
  std::vector<std::string> parts;
  if (layout.attention_cp > 1)
    parts.push_back(fmt::format("{} ranks share a prefill's tokens", layout.attention_cp));
  if (layout.kv_ways > 1)
    parts.push_back(fmt::format("KV is split {} ways, by layer", layout.kv_ways));
  return fmt::format("{}", fmt::join(parts, "; "));
}

int64_t spare_ranks(const MemoryPlan& plan) {
  const Layout& layout = plan.layout;
  return layout.regroups ? layout.ranks - least_ranks(layout, plan.model.moe->experts) : 0;
}

void describe_offloading(const MemoryPlan& plan,
                         std::vector<std::pair<std::string, std::string>>& lines) {
  const ExpertSplit& split = plan.split;
  lines.emplace_back(
      "on the CPU",
      fmt::format("{} of a rank's {} experts in each layer, on {} in {}", split.offloaded(),
                  split.slots, count_of(plan.host.threads, "thread"),
                  count_of(split.pools, "pool")));
  lines.emplace_back(
      "to the GPU",
      fmt::format("{}; {}", split.swaps_per_step > 0 ? "the busiest move" : "none moves",
                  split.stream_tokens > 0 ? "all stream in steps of " +
                                                count_of(split.stream_tokens, "token") + " or more"
                                          : std::string("none streams")));
}

nlohmann::ordered_json offload_json(const MemoryPlan& plan) {
  const ExpertSplit& split = plan.split;
  if (!split.offloads()) return nullptr;
  return {{"gpu_experts_per_rank", split.resident},
          {"cpu_experts_per_rank", split.offloaded()},
          {"pools_per_rank", split.pools},
          {"threads_per_rank", plan.host.threads},
          {"stream_tokens", split.stream_tokens},
          {"swaps_per_step", split.swaps_per_step},
          {"host_bytes_per_rank",
           {{"weights", plan.host.weights},
            {"workspace", plan.host.workspace},
            {"total", plan.host.total()}}}};
}

std::string host_tier_text(const MemoryPlan& plan) {
  const HostTierPlan& tier = plan.host_tier;
  std::string text = count_of(tier.pages * plan.limits.page_size, "token");
  if (plan.window_pages > 0) text += ", " + count_of(tier.window_pages, "window page");
  if (plan.limits.recurrent) text += ", " + count_of(tier.checkpoints, "checkpoint");
  text += fmt::format(" a rank, in {} of host memory", format_bytes(tier.bytes));
  if (tier.sharers[0] > 1) text += fmt::format("; {} ranks keep one copy of KV", tier.sharers[0]);
  return text;
}

nlohmann::ordered_json host_tier_json(const MemoryPlan& plan) {
  const HostTierPlan& tier = plan.host_tier;
  if (tier.pages == 0) return nullptr;
  return {{"kv_tokens_per_rank", tier.pages * plan.limits.page_size},
          {"window_pages_per_rank", tier.window_pages},
          {"state_checkpoints_per_rank", tier.checkpoints},
          {"bytes_per_rank", tier.bytes},
          {"ranks_per_kv_copy", tier.sharers[0]},
          {"disk_limit_bytes", tier.disk_bytes}};
}

}  // namespace

std::string grouped(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::vector<std::pair<std::string, std::string>> describe_layout(const MemoryPlan& plan) {
  const ModelConfig& model = plan.model;
  const Layout& layout = plan.layout;
  const StepLimits& limits = plan.limits;
  std::vector<std::pair<std::string, std::string>> lines;
  lines.emplace_back("model",
                     fmt::format("{}, {}{}, {}{} weights", model.model_type,
                                 count_of(model.layer_count(), "layer"),
                                 model.moe ? ", " + count_of(model.moe->experts, "expert") : "",
                                 model.quantization.gguf ? "mostly " : "",
                                 format_name(model.quantization.main_format())));
  if (layout.world_size() > 1) {
    lines.emplace_back("ranks", fmt::format("{} on {}, as {}", layout.world_size(),
                                            count_of(layout.all_nodes, "node"),
                                            count_of(layout.replicas, "replica")));
    if (layout.stages > 1) {
      lines.emplace_back("stages",
                         fmt::format("{} of {}, with {} layers; the figures below are stage {}'s",
                                     layout.stages, count_of(layout.ranks, "rank"),
                                     fmt::join(stage_layers(plan), " + "), layout.stage));
    }
    lines.emplace_back(
        "attention",
        fmt::format("{} of {}, {} a rank", count_of(layout.attention_groups, "group"),
                    count_of(layout.attention_tp, "rank"), count_of(plan.attention_heads, "head")));
    if (layout.attention_cp > 1 || layout.kv_ways > 1)
      lines.emplace_back("context", context_text(layout));
    if (model.moe) {
      lines.emplace_back("experts",
                         fmt::format("{} a rank, each {}; exchange: {}", layout.experts_per_rank,
                                     split_text(layout.expert_tp), exchange_name(layout.exchange)));
    }
    if (layout.regroups)
      lines.emplace_back("regrouping", "it can lose " + count_of(spare_ranks(plan), "rank"));
    lines.emplace_back("other parts",
                       fmt::format("dense layers {}, output head {}", split_text(layout.dense_tp),
                                   split_text(layout.head_tp)));
  }
  if (plan.split.offloads()) describe_offloading(plan, lines);
  lines.emplace_back("a step",
                     fmt::format("up to {} and {}{}", count_of(limits.requests, "request"),
                                 count_of(limits.prefill_tokens, "prefill token"),
                                 layout.attention_groups > 1
                                     ? fmt::format(" in each group (the flags divided by {})",
                                                   layout.attention_groups)
                                     : ""));
  if (!limits.graph_batches.empty()) {
    lines.emplace_back("graphs",
                       fmt::format("{} sizes, up to a batch of {}", limits.graph_batches.size(),
                                   limits.graph_batches.back()));
  }
  lines.emplace_back("KV", fmt::format("{} a rank in pages of {}, at {} bytes a token",
                                       count_of(plan.kv_tokens(), "token"), limits.page_size,
                                       grouped(plan.kv_bytes_per_token)));
  if (plan.window_pages > 0) {
    lines.emplace_back(
        "windows", fmt::format("{} a rank, of {} each; a request holds about {}",
                               count_of(plan.window_pages, "page"),
                               format_bytes(plan.window_page_bytes), limits.least_window_pages()));
  }
  if (limits.recurrent) {
    lines.emplace_back(
        "recurrent state",
        fmt::format("{} of {} and {} of {}, on each rank", count_of(plan.slots(), "slot"),
                    format_bytes(plan.slot_bytes), count_of(plan.checkpoints, "checkpoint"),
                    format_bytes(plan.checkpoint_bytes)));
  }
  if (plan.host_tier.pages > 0) lines.emplace_back("host tier", host_tier_text(plan));
  if (const int64_t bytes = plan.host_tier.disk_bytes; bytes > 0)
    lines.emplace_back("disk tier",
                       fmt::format("up to {}, for all who share its folder", format_bytes(bytes)));
  if (const int64_t bytes = model.ngram_table_bytes(); bytes > 0)
    lines.emplace_back("n-gram tables", format_bytes(bytes) + " of host memory on each node");
  lines.emplace_back("longest request", count_of(plan.longest_request(), "token"));
  return lines;
}

std::string memory_summary(const MemoryPlan& plan) {
  std::vector<std::string> parts;
  for (const MemoryPart& part : memory_parts(plan)) {
    if (part.bytes > 0) parts.push_back(fmt::format("{} {}", part.name, format_bytes(part.bytes)));
  }
  if (plan.split.offloads()) parts.push_back("on the host " + format_bytes(plan.host.total()));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string capacity_text(const MemoryPlan& plan, int64_t request_length) {
  const int64_t fitting = requests_that_fit(plan, request_length);
  const int64_t groups = plan.layout.attention_groups * plan.layout.replicas;
  return fmt::format("{} of {} tokens{}", count_of(fitting * groups, "request"),
                     grouped(request_length),
                     groups > 1 ? fmt::format(" ({} in each group)", grouped(fitting)) : "");
}

std::string plan_text(const MemoryPlan& plan, int64_t request_length) {
  auto lines = describe_layout(plan);
  lines.emplace_back("fit at once", capacity_text(plan, request_length));
  std::string text;
  for (const auto& [label, value] : lines) text += fmt::format("{:<16} {}\n", label, value);

  const int64_t memory = plan.rank_memory_bytes;
  text += fmt::format("\nmemory of each rank {:>12}\n", format_bytes(memory));
  std::string bar;
  int64_t so_far = 0;
  for (const MemoryPart& part : memory_parts(plan)) {
    text += fmt::format("  {} {:<16} {:>11} {:>5.1f}%\n", part.mark, part.name,
                        format_bytes(part.bytes),
                        100 * static_cast<double>(part.bytes) / static_cast<double>(memory));
    so_far += part.bytes;
    bar.resize((so_far * kBarWidth + memory / 2) / memory, part.mark);
  }
  text += fmt::format("  [{}]\n", bar);
  if (!plan.split.offloads()) return text;
  return text + fmt::format("\nits host memory {:>16}\n    {:<16} {:>11}\n    {:<16} {:>11}\n",
                            format_bytes(plan.host.total()), "experts",
                            format_bytes(plan.host.weights), "workspaces",
                            format_bytes(plan.host.workspace));
}

nlohmann::ordered_json plan_json(const MemoryPlan& plan, int64_t request_length) {
  const Layout& layout = plan.layout;
  const RankBytes& bytes = plan.bytes;
  return {{"version", 1},
          {"model_type", plan.model.model_type},
          {"world_size", layout.world_size()},
          {"nodes", layout.all_nodes},
          {"replicas", layout.replicas},
          {"attention_dp_size", layout.attention_groups},
          {"attention_tp_size", layout.attention_tp},
          {"attention_cp_size", layout.attention_cp},
          {"dcp_size", layout.kv_ways},
          {"pp_size", layout.stages},
          {"layers_per_stage", stage_layers(plan)},
          {"stage", layout.stage},
          {"ep_size", layout.expert_groups},
          {"expert_tp_size", layout.expert_tp},
          {"expert_exchange", exchange_name(layout.exchange)},
          {"experts_per_rank", layout.experts_per_rank},
          {"max_lost_ranks", spare_ranks(plan)},
          {"max_running_requests_per_dp", plan.limits.requests},
          {"prefill_tokens_per_dp", plan.limits.prefill_tokens},
          {"page_size", plan.limits.page_size},
          {"context_length", plan.limits.context_length},
          {"kv_bytes_per_token", plan.kv_bytes_per_token},
          {"kv_tokens_per_rank", plan.kv_tokens()},
          {"kv_tokens_total", plan.total_kv_tokens()},
          {"window_pages_per_rank", plan.window_pages},
          {"window_page_bytes", plan.window_page_bytes},
          {"state_slots_per_rank", plan.slots()},
          {"state_slot_bytes", plan.slot_bytes},
          {"state_checkpoints_per_rank", plan.checkpoints},
          {"state_checkpoint_bytes", plan.checkpoint_bytes},
          {"ngram_table_bytes", plan.model.ngram_table_bytes()},
          {"longest_request", plan.longest_request()},
          {"request_length", request_length},
          {"requests_that_fit_per_dp", requests_that_fit(plan, request_length)},
          {"memory_bytes_per_rank", plan.rank_memory_bytes},
          {"bytes_per_rank",
           {{"weights", bytes.weights},
            {"adapters", bytes.adapters},
            {"kv", bytes.kv},
            {"state", bytes.state},
            {"workspace", bytes.workspace},
            {"exchange", bytes.exchange},
            {"reserve", bytes.reserve},
            {"total", bytes.total()}}},
          {"lora_slots", plan.adapters.slots},
          {"offload", offload_json(plan)},
          {"host_tier", host_tier_json(plan)},
          {"warnings", plan.warnings}};
}

}  // namespace shoal
