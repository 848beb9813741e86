#include "model/plan/resolve_limits.h"

#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/nearest.h"
#include "model/layers/layer.h"

namespace shoal {
namespace {

struct Defaults {
  int64_t page_size;
  int64_t requests;  // A group's.
  int64_t chunk;     // All groups'.
  int64_t graph_batch;
};

constexpr Defaults kGpuDefaults{
    .page_size = 64, .requests = 2048, .chunk = 8192, .graph_batch = 512};
constexpr Defaults kCpuDefaults{.page_size = 16, .requests = 256, .chunk = 2048, .graph_batch = 0};
constexpr int64_t kLeastAbsorbedTokens = 1024;
constexpr int64_t kLeastLogitRows = 128;
// Of all ranks together. The first is 32 ranks with --max-prefill-tokens' default each. The
// second is lower because each choice has a reply there.
constexpr int64_t kNormalRoundTokens = 524288;
constexpr int64_t kDeterministicRoundTokens = 16384;
// Room beside the chunk, of all ranks together. The default limit on requests would ask for far
// more than usually run.
constexpr int64_t kDecodeRoundTokens = 65536;
// From about this many query tokens, MLA's expanded form costs less than the absorbed one.
constexpr int64_t kLongRowTokens = 128;
constexpr int64_t kBorrowedContexts = 2;

int64_t resolve_context(const ModelConfig& model, const PlanOptions& options) {
  const int64_t length = options.context_length.value_or(model.max_positions);
  if (length > model.max_positions && !options.allow_longer_context) {
    throw invalid(fmt::format("--context-length {} is more than the model's {} positions", length,
                              model.max_positions),
                  "lower it, or insist with SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1");
  }
  return length;
}

int64_t resolve_page_size(const ModelConfig& model, const PlanOptions& options, int64_t usual) {
  const int64_t multiple = cache_needs(model).page_multiple;
  const int64_t size = options.page_size.value_or(std::lcm(usual, multiple));
  if (size % multiple == 0) return size;
  throw invalid(
      fmt::format("--page-size {} does not hold whole groups of the {} tokens that this model {}",
                  size, multiple, cache_needs(model).recurrent ? "takes together" : "pools"),
      fmt::format("use {}, or drop the flag", round_up(size, multiple)));
}

int64_t per_group(const char* flag, int64_t total, int64_t groups) {
  if (total < groups) {
    throw invalid(
        fmt::format("{} {} leaves nothing for each of {} attention groups", flag, total, groups),
        fmt::format("use {} {} or more", flag, groups));
  }
  return total / groups;
}

int64_t resolve_prefill(const PlanOptions& options, int64_t groups, int64_t usual_chunk) {
  const int64_t total = options.chunked_prefill_size.value_or(std::max(usual_chunk, groups));
  if (total < 1) return options.max_prefill_tokens;
  const int64_t chunk = per_group("--chunked-prefill-size", total, groups);
  // SGLang's pages hold one token unless asked, so only a page size that was asked for can clash.
  if (options.page_size && options.role != Role::kDecode && chunk % *options.page_size != 0) {
    const int64_t unit = *options.page_size * groups;
    std::vector sizes{round_up(total, unit)};
    if (total > unit) sizes.insert(sizes.begin(), total / unit * unit);
    throw invalid(
        fmt::format("a prefill chunk of {} tokens{} is not a multiple of the page size, {}", chunk,
                    groups > 1 ? fmt::format(" ({} over {} attention groups)", total, groups) : "",
                    *options.page_size),
        fmt::format("use --chunked-prefill-size {}", either(sizes)));
  }
  return std::min(chunk, options.max_prefill_tokens);
}

std::vector<int64_t> resolve_graph_batches(const PlanOptions& options, int64_t usual_largest,
                                           int64_t requests) {
  if (!options.graphs || options.role == Role::kPrefill) return {};
  std::vector<int64_t> batches = options.graph_batches;
  if (batches.empty()) {
    const int64_t largest = std::min(options.graph_max_batch.value_or(usual_largest), requests);
    for (int64_t batch = 1; batch < largest;
         batch += std::min<int64_t>(batch, batch < 128 ? 8 : 32)) {
      batches.push_back(batch);
    }
    if (largest > 0) batches.push_back(largest);
  }
  for (int64_t& batch : batches) batch = std::min(batch, requests);
  std::ranges::sort(batches);
  batches.erase(std::ranges::unique(batches).begin(), batches.end());
  return batches;
}

// Rows have any number of drafts, so these graphs go by a step's tokens.
std::vector<int64_t> resolve_verify_batches(const std::vector<int64_t>& batches, int64_t widest) {
  std::vector<int64_t> tokens;
  if (widest == 1) return tokens;
  for (const int64_t batch : batches) {
    if (batch > 1) tokens.push_back(batch);
  }
  for (const int64_t batch : batches) {
    if (batch * widest > batches.back()) tokens.push_back(batch * widest);
  }
  return tokens;
}

}  // namespace

PlanOptions without_refused_limits(const ModelConfig& model, PlanOptions options,
                                   Refusals& refusals) {
  if (options.mtp && model.drafter_layers() == 0) {
    refusals.add(invalid("drafting with the MTP layer was asked for, and this model has none",
                         model.bundled_draft
                             ? "use --speculative-algorithm DSPARK, whose drafter it has"
                             : "drop --speculative-algorithm, or use NGRAM"));
    options.mtp = false;
  }
  const int64_t groups = derive_layout(model, options.layout).attention_groups;
  const auto drop_unless = [&](std::optional<int64_t>& option, const auto& check) {
    if (option && !refusals.attempt(check)) option.reset();
  };
  std::optional<int64_t>& requests = options.max_running_requests;
  drop_unless(options.context_length, [&] { resolve_context(model, options); });
  drop_unless(options.page_size, [&] { resolve_page_size(model, options, 1); });
  drop_unless(requests, [&] { per_group("--max-running-requests", *requests, groups); });
  drop_unless(options.max_states, [&] {
    if (cache_needs(model).recurrent)
      per_group("--max-mamba-cache-size", *options.max_states, groups);
  });
  if (options.chunked_prefill_size &&
      !refusals.attempt([&] { resolve_prefill(options, groups, 0); })) {
    options.chunked_prefill_size = groups * options.page_size.value_or(1);
  }
  return options;
}

StepLimits resolve_limits(const ModelConfig& model, const Layout& layout,
                          const PlanOptions& options, const Hardware& hardware) {
  const Defaults& usual = hardware.gpu ? kGpuDefaults : kCpuDefaults;
  const int64_t groups = layout.attention_groups;
  StepLimits limits;
  limits.context_length = resolve_context(model, options);
  const CacheNeeds needs = cache_needs(model);
  limits.draft_tokens = options.draft_tokens;
  if (const auto& draft = model.draft_model; options.mtp && draft && draft->block > 0) {
    limits.block_filler = draft->mask_token;
    if (options.draft_tokens == 1) limits.draft_tokens = draft->block + 1;
  }
  limits.draft_tokens = std::min(limits.draft_tokens, needs.most_draft_tokens);
  limits.mtp = options.mtp;
  limits.page_size = resolve_page_size(model, options, usual.page_size);
  limits.window_tokens = needs.window_tokens;
  limits.recurrent = needs.recurrent;
  limits.requests =
      per_group("--max-running-requests",
                options.max_running_requests.value_or(usual.requests * groups), groups);
  if (const auto cap = options.running_requests_cap) {
    limits.requests = std::clamp<int64_t>(*cap / groups, 1, limits.requests);
  }
  limits.requests = options.slots.value_or(limits.requests);
  limits.prefill_tokens = resolve_prefill(options, groups, usual.chunk);
  // A normal exchange waits for its counts on the host, which a graph cannot do.
  if (layout.exchange != ExpertExchange::kNormal) {
    limits.graph_batches = resolve_graph_batches(options, usual.graph_batch, limits.requests);
  }
  limits.verify_batches = resolve_verify_batches(limits.graph_batches, limits.draft_tokens);

  const int64_t graph_rows =
      (limits.graph_batches.empty() ? 0 : limits.graph_batches.back()) * limits.draft_tokens;
  if (options.experts.overlap_tokens && layout.exchange != ExpertExchange::kGather &&
      layout.attention_cp == 1 && layout.kv_ways == 1) {
    limits.lanes = 2;
    limits.overlap_tokens = *options.experts.overlap_tokens * layout.attention_tp;
  }
  if (options.records_experts && !model.moe)
    throw invalid("this model has no experts to return", "drop --enable-return-routed-experts");
  limits.records_experts = options.records_experts;
  limits.tokens = round_up(limits.prefill_tokens + limits.draws(), limits.lanes);
  limits.absorbed_tokens = std::min(limits.tokens, std::max(graph_rows, +kLeastAbsorbedTokens));
  limits.logit_rows = std::min(limits.tokens, std::max(graph_rows, +kLeastLogitRows));
  limits.long_row_tokens =
      options.deterministic || !needs.takes_long_rows ? limits.tokens + 1 : kLongRowTokens;
  limits.sequences = std::max(graph_rows, limits.requests + limits.tokens / limits.absorbed_tokens);
  if (limits.lanes > 1) limits.sequences += 2;  // One is cut at the middle, and one pads.
  if (layout.attention_cp > 1) limits.sequences += 2 * layout.attention_cp;
  if (layout.kv_ways > 1) {
    limits.sequences += limits.tokens / limits.absorbed_tokens;
    limits.borrowed_positions = kBorrowedContexts * limits.context_length;
  }

  const int64_t share = ceil_div(limits.tokens, layout.attention_tp);
  const bool uses_both = layout.exchange == ExpertExchange::kAuto;
  if (uses_both || layout.exchange == ExpertExchange::kNormal) {
    const int64_t most = ceil_div(
        options.deterministic ? kDeterministicRoundTokens : kNormalRoundTokens, layout.ranks);
    const int64_t whole = std::min(share, ceil_div(limits.prefill_tokens, layout.attention_tp) +
                                              ceil_div(kDecodeRoundTokens, layout.ranks));
    // A step that is too small to halve has one lane to itself.
    const int64_t unhalved = std::min(whole, limits.overlap_tokens / layout.attention_tp);
    limits.normal_tokens =
        std::min(std::max(ceil_div(whole, limits.lanes), unhalved), ceil_div(most, limits.lanes));
  }
  if (uses_both || layout.exchange == ExpertExchange::kLowLatency) {
    limits.low_latency_tokens = ceil_div(std::min(share, options.dispatch_tokens), limits.lanes);
  }
  return limits;
}

}  // namespace shoal
