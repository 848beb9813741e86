#include "model/parallel/split_check.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/nearest.h"
#include "base/refusals.h"

namespace shoal {
namespace {

using Flaw = LayoutFlaw;

constexpr int64_t kLargestSuggestion = 1024;

std::string uneven(const ModelConfig& model, const char* what, int64_t width, int64_t ways) {
  const auto [block, format] = model.quantization.uncut(width);
  return fmt::format(
      "{} of {} does not split {} ways{}", what, width, ways,
      block == 1 ? "" : fmt::format(" into whole {} blocks of {}", format_name(format), block));
}

void check_ranks(const LayoutOptions& options, std::vector<Flaw>& flaws) {
  if (options.replica_ranks() % options.nodes != 0) {
    flaws.push_back({fmt::format("{} ranks do not divide over {} nodes", options.replica_ranks(),
                                 options.nodes),
                     "--nnodes", &LayoutOptions::nodes});
  } else if (options.nodes % options.pp != 0 && options.pp % options.nodes != 0) {
    flaws.push_back(
        {fmt::format("{} stages on {} nodes would not each have whole nodes, or a share "
                     "of one",
                     options.pp, options.nodes),
         "--nnodes", &LayoutOptions::nodes});
  }
  if (options.dp > 1 && options.nodes > 1 && !options.dp_attention) {
    flaws.push_back(
        {.cause = fmt::format("{} whole replicas cannot span {} nodes", options.dp, options.nodes),
         .other_remedy =
             "use --attn-dp-size in place of --dp-size, or start one server for each replica"});
  }
  if (options.dp_attention && options.tp % options.dp != 0) {
    flaws.push_back(
        {fmt::format("{} ranks do not divide into {} attention groups", options.tp, options.dp),
         options.groups_flag, &LayoutOptions::dp});
  }
  if (options.dp_lm_head && !options.dp_attention) {
    flaws.push_back({.cause = "--enable-dp-lm-head needs data-parallel attention",
                     .other_remedy = "use --attn-dp-size in place of --dp-size, or drop the flag"});
  }
}

void check_context(const LayoutOptions& options, const Layout& layout, std::vector<Flaw>& flaws) {
  const auto divides = [&](int64_t ways, const char* flag, int64_t LayoutOptions::* value) {
    if (layout.attention_tp % ways == 0) return true;
    flaws.push_back(
        {fmt::format("{} {} does not divide an attention group's {} rank{}", flag, ways,
                     layout.attention_tp, layout.attention_tp == 1 ? "" : "s"),
         flag, value,
         fmt::format("make --tp-size a multiple of {}", ways * layout.attention_groups)});
    return false;
  };
  if (divides(options.kv_ways, "--dcp-size", &LayoutOptions::kv_ways) &&
      divides(options.cp, "--attn-cp-size", &LayoutOptions::cp) && options.cp > 1 &&
      options.kv_ways > 1 && options.kv_ways != options.cp) {
    flaws.push_back(
        {.cause = fmt::format("KV cannot be split over {} ranks while {} share a prefill",
                              options.kv_ways, options.cp),
         .other_remedy = "give --dcp-size and --attn-cp-size one value"});
  }
}

void check_experts(const ModelConfig& model, const LayoutOptions& options, const Layout& layout,
                   std::vector<Flaw>& flaws) {
  if (!model.moe) {
    if (options.redundant_experts > 0) {
      flaws.push_back({.cause = "this model has no experts to copy",
                       .other_remedy = "drop --ep-num-redundant-experts"});
    }
    return;
  }
  if (layout.ranks % layout.expert_groups != 0) {
    flaws.push_back({fmt::format("{} ranks do not divide into {} expert groups", layout.ranks,
                                 layout.expert_groups),
                     "--ep-size", &LayoutOptions::ep});
    return;
  }
  if (!options.lost_ranks &&
      (model.moe->experts + options.redundant_experts) % layout.expert_groups != 0) {
    flaws.push_back(
        {fmt::format("{} routed + {} redundant experts do not divide over {} ranks",
                     model.moe->experts, options.redundant_experts, layout.expert_groups),
         "--ep-num-redundant-experts", &LayoutOptions::redundant_experts});
  }
}

void check_regrouping(const ModelConfig& model, const LayoutOptions& options, const Layout& layout,
                      std::vector<Flaw>& flaws) {
  if (!options.lost_ranks) return;
  const char* const use_replicas = "use --dp-size, whose whole replicas fail alone with no flag";
  const int64_t lost = round_up(*options.lost_ranks, layout.attention_tp);
  if (options.pp > 1) {
    flaws.push_back({.cause = "the ranks of a pipeline cannot regroup",
                     .other_remedy = "drop --max-lost-ranks or --pp-size"});
  } else if (!model.moe) {
    flaws.push_back({.cause = "this model has no experts, so its ranks cannot regroup",
                     .other_remedy = fmt::format("drop --max-lost-ranks and {}", use_replicas)});
  } else if (layout.attention_groups == 1 || layout.exchange == ExpertExchange::kGather) {
    flaws.push_back({.cause = "ranks regroup only under DP attention with an all-to-all",
                     .other_remedy = "add --attn-dp-size and --moe-a2a-backend deepep, or drop "
                                     "--max-lost-ranks"});
  } else if (layout.ranks - lost < 2) {
    flaws.push_back(
        {.cause = fmt::format("{} ranks cannot lose {} and regroup: attention groups of {} are "
                              "lost whole, and two ranks must be left",
                              layout.ranks, *options.lost_ranks, layout.attention_tp),
         .other_remedy = fmt::format("lower --max-lost-ranks, or drop it and {}", use_replicas)});
  }
}

void check_head(const ModelConfig& model, const LayoutOptions& options, const Layout& layout,
                std::vector<Flaw>& flaws) {
  if (round_up(model.vocab, kVocabPadding) % layout.head_tp != 0) {
    Flaw flaw{fmt::format("a vocabulary of {} does not divide over {} ranks", model.vocab,
                          layout.head_tp),
              "--tp-size", &LayoutOptions::tp};
    if (options.dp_lm_head) {
      flaw = {flaw.cause, options.groups_flag, &LayoutOptions::dp};
    } else if (options.dp_attention) {
      flaw = {.cause = flaw.cause, .other_remedy = "add --enable-dp-lm-head"};
    }
    flaws.push_back(flaw);
  }
}

std::vector<Flaw> find_flaws(const ModelConfig& model, const LayoutOptions& options,
                             const CheckLayers& check_layers) {
  SplitCheck check(model, options);
  check_layers(check);
  return check.flaws();
}

// Offers only values that leave fewer flaws than there are now.
std::string remedy_for(const ModelConfig& model, const LayoutOptions& options,
                       const CheckLayers& check_layers, const std::vector<Flaw>& flaws,
                       const Flaw& flaw) {
  std::vector<std::string> remedies;
  if (flaw.flag != nullptr) {
    const int64_t least = flaw.value == &LayoutOptions::redundant_experts ? 0 : 1;
    const auto values = nearest(options.*flaw.value, least, kLargestSuggestion, [&](int64_t value) {
      LayoutOptions changed = options;
      changed.*flaw.value = value;
      const std::vector<Flaw> left = find_flaws(model, changed, check_layers);
      return left.size() < flaws.size() && std::ranges::count(left, flaw.value, &Flaw::value) == 0;
    });
    if (!values.empty()) remedies.push_back(fmt::format("use {} {}", flaw.flag, either(values)));
  }
  if (!flaw.other_remedy.empty()) remedies.push_back(flaw.other_remedy);
  if (remedies.empty())
    return "use fewer ranks; for GPUs, `shoal plan --gpus N` lists the layouts that work";
  return fmt::format("{}", fmt::join(remedies, "; or "));
}

}  // namespace

void SplitCheck::add_attention_flaw(std::string cause) {
  if (options_.dp_attention) {
    attention_.push_back({std::move(cause), options_.groups_flag, &LayoutOptions::dp});
    return;
  }
  attention_.push_back({std::move(cause), "--tp-size", &LayoutOptions::tp,
                        fmt::format("use --attn-dp-size {}", options_.tp)});
}

bool SplitCheck::attention_parts(std::string_view parts, int64_t count) {
  if (count % attention_ways() == 0) return true;
  add_attention_flaw(
      fmt::format("{} {} do not divide over {} ranks", count, parts, attention_ways()));
  return false;
}

bool SplitCheck::heads(const char* kind, int64_t count, bool may_replicate) {
  return (may_replicate && attention_ways() % count == 0) ||
         attention_parts(fmt::format("{} heads", kind), count);
}

bool SplitCheck::attention_width(const char* what, int64_t width, int64_t ways) {
  if (model_.quantization.splits(width, ways)) return true;
  add_attention_flaw(uneven(model_, what, width, ways));
  return false;
}

void SplitCheck::expert_width(int64_t width) {
  const bool has_groups = layout_.ranks % layout_.expert_groups == 0;  // If not, that is the flaw.
  if (!has_groups || model_.quantization.splits(width, layout_.expert_tp)) return;
  experts_.push_back({uneven(model_, "an expert's width", width, layout_.expert_tp), "--ep-size",
                      &LayoutOptions::ep});
}

void SplitCheck::dense_width(int64_t width) {
  if (model_.quantization.splits(width, layout_.dense_tp)) return;
  dense_.push_back({.cause = uneven(model_, "the dense layers' width", width, layout_.dense_tp),
                    .other_remedy = "add --moe-dense-tp-size 1"});
}

std::vector<LayoutFlaw> SplitCheck::flaws() const {
  std::vector<Flaw> all;
  const auto add = [&](const std::vector<Flaw>& more) {
    for (const Flaw& flaw : more) {
      if (std::ranges::count(all, flaw.cause, &Flaw::cause) == 0) all.push_back(flaw);
    }
  };
  check_ranks(options_, all);
  const size_t before = all.size();
  check_context(options_, layout_, all);
  if (all.size() == before) add(attention_);
  check_experts(model_, options_, layout_, all);
  check_regrouping(model_, options_, layout_, all);
  add(experts_);
  add(dense_);
  check_head(model_, options_, layout_, all);
  return all;
}

void require_no_flaws(const ModelConfig& model, const LayoutOptions& options,
                      const CheckLayers& check_layers) {
  const std::vector<Flaw> flaws = find_flaws(model, options, check_layers);
  Refusals refusals;
  for (const Flaw& flaw : flaws) {
    refusals.add(invalid(flaw.cause, remedy_for(model, options, check_layers, flaws, flaw)));
  }
  refusals.throw_if_any();
}

}  // namespace shoal
