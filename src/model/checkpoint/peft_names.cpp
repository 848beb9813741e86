#include "model/checkpoint/peft_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "base/split.h"

namespace shoal {
namespace {

using Respelling = std::pair<std::string_view, std::string_view>;

// A part with an empty spelling is left out.
constexpr Respelling kCommonParts[] = {
    {"block_sparse_moe", "mlp"}, {"ffn", "mlp"},       {"attn", "self_attn"},
    {"w1", "gate_proj"},         {"w3", "up_proj"},    {"w2", "down_proj"},
    {"wq_a", "q_a_proj"},        {"wq_b", "q_b_proj"}, {"wkv", "kv_proj"},
    {"wo_a", "o_a_proj"},        {"wo_b", "o_b_proj"}, {"wgate", "gate_proj"},
    {"forget_gate", ""},         {"scorer", ""}};

constexpr Respelling kFusedParts[] = {{"q_proj", "qkv_proj"},
                                      {"k_proj", "qkv_proj"},
                                      {"v_proj", "qkv_proj"},
                                      {"gate_proj", "gate_up_proj"},
                                      {"up_proj", "gate_up_proj"},
                                      {"q_a_proj", "fused_qkv_a_proj_with_mqa"},
                                      {"kv_a_proj_with_mqa", "fused_qkv_a_proj_with_mqa"},
                                      {"in_proj_qkv", "in_proj_qkvz"},
                                      {"in_proj_z", "in_proj_qkvz"},
                                      {"in_proj_a", "in_proj_ba"},
                                      {"in_proj_b", "in_proj_ba"}};

std::string respelt(std::string_view name, std::span<const Respelling> spellings) {
  std::vector<std::string_view> parts = split(name, '.');
  for (std::string_view& part : parts) {
    const auto found = std::ranges::find(spellings, part, &Respelling::first);
    if (found != spellings.end()) part = found->second;
  }
  std::erase(parts, "");
  // DeepSeek has the indexer's compressor within the indexer, and transformers the other way round.
  if (std::ranges::count(parts, "indexer") > 0) std::erase(parts, "compressor");
  return fmt::to_string(fmt::join(parts, "."));
}

}  // namespace

std::string common_spelling(std::string_view module) { return respelt(module, kCommonParts); }

bool is_target(std::string_view module, const std::vector<std::string>& targets) {
  const std::string fused = "." + respelt(module, kFusedParts);
  return std::ranges::any_of(targets, [&](const std::string& target) {
    return target == kAllModules ||
           fused.ends_with("." + respelt(common_spelling(target), kFusedParts));
  });
}

}  // namespace shoal
