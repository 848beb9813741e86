#include "runtime/check/kernels.h"

#include <numeric>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"
#include "compute/reference/reference_device.h"
#include "runtime/check/gemms.h"

namespace shoal::check {
namespace {

using conformance::Batch;
using conformance::kPadding;
using conformance::Results;
using conformance::Rig;
using conformance::Shape;
using conformance::StateBatch;
using conformance::WindowBatch;

constexpr int64_t kRows = 3;
constexpr int64_t kChosenKeys = 64;
constexpr int64_t kLongest = 256;
constexpr int32_t kPromptTokens = 128;  // A GPU takes fewer as it takes a decode step.

// The plan's, with room for the batches below however small its limits are.
Workload workload_for(const MemoryPlan& plan) {
  constexpr int64_t kTokens = 80;
  Workload workload = plan.workload;
  workload.max_tokens =
      std::max<int64_t>(workload.max_tokens, workload.gqa.empty() ? kTokens : kPromptTokens);
  workload.max_length = std::max(workload.max_length, kLongest);
  workload.max_logit_rows = std::max<int64_t>(workload.max_logit_rows, 4);
  workload.vocab = std::max<int64_t>(workload.vocab, 16);
  for (MlaWorkload& mla : workload.mla) {
    mla.max_absorbed_tokens = std::max(mla.max_absorbed_tokens, kTokens);
    if (mla.top_k > 0) mla.top_k = std::max(mla.top_k, kChosenKeys);
  }
  for (MoeWorkload& moe : workload.moe) moe.max_tokens = std::max(moe.max_tokens, kTokens);
  for (IndexWorkload& index : workload.index) {
    index.top_k = std::max(index.top_k, kChosenKeys);
    index.max_tokens = std::max<int64_t>(index.max_tokens, 8);
    workload.max_length = std::max(workload.max_length, kLongest * index.ratio);
  }
  for (WindowWorkload& window : workload.window) {
    window.max_tokens = std::max(window.max_tokens, kTokens);
    if (window.top_k > 0) window.top_k = std::max(window.top_k, kChosenKeys);
    workload.max_length = std::max(workload.max_length, 2 * kLongest);
  }
  for (PoolWorkload& pool : workload.pools) pool.max_tokens = std::max(pool.max_tokens, kTokens);
  return workload;
}

// The same on every back end but for its few lines of integers, which must agree exactly.
Results accept_drafts(Rig& rig) {
  const std::vector<StepToken> tokens{
      {TokenRef::known(9)}, {TokenRef::known(1)}, {TokenRef::known(2)}};
  const Shape<2> one{1, 1};
  const AcceptDrafts op{
      .rows = rig.list<DraftedRow>({{0, 0, 2}}),
      .tokens = rig.list(tokens),
      .sampled = rig.list<TokenId>({1, 7, 8}),
      .pages = rig.list<PageId>({PageId{5}, PageId{2}}),
      .page_size = 4,
      .last_kept = rig.integers<1>({1}),
      .next_tokens = {rig.list<StepToken>({{{}, 3, 5 * 4 + 3}}).data, one},
      .next_sequences = {rig.list<Sequence>({{0, 1, 4, 0}}).data, one},
      .next_sampling = {rig.list<SamplingRow>({{.request_index = 0, .length = 4}}).data, one},
      .window_pages = rig.list<PageId>({PageId{1}, PageId{7}})};
  rig.run(op);
  const StepToken next = rig.fetch(op.next_tokens[0])[0];
  return {rig.read("last kept", op.last_kept),
          {"next slots", {static_cast<float>(next.slot), static_cast<float>(next.window_slot)}}};
}

constexpr int64_t kAdaptedWidth = 256;  // It holds whole blocks of any format.

class KernelChecks {
 public:
  KernelChecks(const MemoryPlan& plan, std::unique_ptr<Device> device,
               const conformance::Precision& precision)
      : plan_(plan),
        work_(plan.workload),
        rig_(std::move(device), workload_for(plan), precision),
        reference_(make_reference_device(), workload_for(plan), precision) {}

  conformance::Mismatches run() {
    rows();
    if (work_.streams > 0) streams();
    if (work_.snapshots > 0) snapshots();
    gemms();
    for (const MlaWorkload& call : work_.mla) latent_attention(call);
    for (const WindowWorkload& call : work_.window) window_attention(call);
    for (const PoolWorkload& call : work_.pools) pooling(call);
    for (const IndexWorkload& call : work_.index) indexer(call);
    for (const GqaWorkload& call : work_.gqa) grouped_attention(call);
    for (const DeltaWorkload& call : work_.delta) recurrence(call);
    for (const NgramWorkload& call : work_.ngrams) ngrams(call);
    for (const MoeWorkload& call : work_.moe) routing(call);
    if (work_.low_rank > 0) adapters();
    sampling();
    return std::move(found_);
  }

 private:
  void compare(const std::string& op, const conformance::Scenario& scenario) {
    conformance::compare(op, scenario(rig_), scenario(reference_), found_);
    rig_.clear();
    reference_.clear();
  }

  // On a small FFN in the format of each of the model's.
  void adapters() {
    std::vector<FfnShape> shapes = work_.dense_ffns;
    for (const MoeWorkload& moe : work_.moe) shapes.push_back(moe.experts);
    for (FfnShape& shape : shapes) {
      shape.count = 1;
      shape.hidden = std::gcd(shape.hidden, kAdaptedWidth);
      shape.width = std::gcd(shape.width, kAdaptedWidth);
      compare(fmt::format("AddLowRank (rank {}, around {} weights)", work_.low_rank,
                          format_name(shape.format)),
              [&](Rig& rig) { return adapted_ffns(rig, shape, kRows, 0, work_.low_rank); });
    }
  }

  void rows() {
    const int64_t hidden = work_.hidden;
    const auto named = [&](const char* op) { return fmt::format("{} (hidden {})", op, hidden); };
    compare(named("Embed"),
            [&](Rig& rig) { return embed(rig, decode_, 8, hidden, work_.streams); });
    // One kernel reads a table in any blocked format, and a file with such a table has such a head.
    if (const WeightFormat format = plan_.head.format; is_blocked(format)) {
      compare(fmt::format("Embed (hidden {}, {})", hidden, format_name(format)),
              [&](Rig& rig) { return embed(rig, decode_, 8, hidden, work_.streams, format); });
    }
    compare(named("GatherRows"), [&](Rig& rig) { return gather_rows(rig, hidden, {8, 0, 3}); });
    compare(named("AddNorm"), [&](Rig& rig) { return add_norm(rig, kRows, hidden, true); });
    std::vector<Shape<3>> norms{{kRows, 1, hidden}};
    for (const NormWorkload& norm : work_.norms) norms.push_back({kRows, norm.groups, norm.width});
    for (const Shape<3>& shape : norms) {
      const std::string op = fmt::format("RmsNorm ({} groups of {})", shape[1], shape[2]);
      compare(op, [&](Rig& rig) { return rms_norm(rig, shape); });
      if (rounds_rows() && shape[1] == 1)
        compare(op, [&](Rig& rig) { return rounded_norms(rig, shape[2]); });
    }
    for (const GateWorkload& call : work_.gates) {
      compare(fmt::format("Gate ({} groups of {})", call.groups, call.width),
              [&](Rig& rig) { return gate(rig, kRows, call); });
    }
    for (const MergeWorkload& call : work_.merges) {
      compare(fmt::format("MergeRows ({} parts of {})", call.parts, call.width),
              [&](Rig& rig) { return merge_rows(rig, kRows, call); });
    }
  }

  void streams() {
    using Delta = conformance::Mixing::Delta;
    using Reads = conformance::Mixing::Reads;
    const std::string op =
        fmt::format("MixStreams ({} streams of {})", work_.streams, work_.hidden);
    for (const Delta delta : {Delta::kNone, Delta::kMixed, Delta::kWithApart, Delta::kAdded}) {
      conformance::Mixing mixing{work_.streams, work_.hidden, delta, delta == Delta::kWithApart,
                                 rounds_rows()};
      if (work_.delays_reads)
        mixing.reads = delta == Delta::kNone ? Reads::kFirst : Reads::kDelayed;
      const int64_t tokens = delta == Delta::kMixed ? prefill_.rows() : kRows;
      compare(op, [&](Rig& rig) { return mixing.mix(rig, tokens); });
    }
  }

  // As the first sublayer, one that sets the last snapshot aside, and the final norm make the call.
  void snapshots() {
    const int64_t hidden = work_.hidden;
    const int64_t room = work_.snapshots;
    for (const conformance::Snapshots& call :
         {conformance::Snapshots{hidden, room, 0, true, 0, false, rounds_rows()},
          {hidden, room, room - 1, true, 2, true, rounds_rows()},
          {hidden, room, room}}) {
      compare(fmt::format("MixSnapshots ({} of {})", call.count, hidden),
              [&](Rig& rig) { return call.mix(rig, kRows); });
    }
  }

  void gemms() {
    GemmChecks checks(rig_, reference_, found_);
    for (const MatrixShape& shape : work_.matrices)
      checks.linear(shape, work_.max_tokens, std::ranges::count(work_.fp32_matrices, shape) > 0);
    const Layout& layout = plan_.layout;
    if (layout.is_last_stage()) {
      checks.linear(plan_.head,
                    work_.max_logit_rows * ceil_div(layout.head_tp, layout.attention_tp), true);
    }
    for (const FfnShape& shape : work_.dense_ffns) checks.feed_forward(shape, work_.max_tokens);
    for (const MoeWorkload& moe : work_.moe) checks.experts(moe);
    for (const MlaWorkload& mla : work_.mla) checks.mla_projections(mla);
  }

  void latent_attention(const MlaWorkload& call) {
    conformance::Mla mla{call.up, call.rope, work_.fp8_cache,
                         call.top_k > 0 ? ceil_div(kChosenKeys, call.group) : 0, call.group};
    const std::string sizes = fmt::format("({} heads, {} cache)", mla.up.heads, cache_name());
    compare("MlaStore " + sizes, [&](Rig& rig) { return mla.store(rig, decode_); });
    compare("MlaDecode " + sizes, [&](Rig& rig) { return mla.decode(rig, decode_); });
    mla.up.heads = 1;  // More would reach no other code.
    if (call.top_k > 0) {
      compare("MlaDecode " + sizes, [&](Rig& rig) { return mla.decode(rig, prefill_); });
    }
    if (plan_.limits.long_row_tokens > plan_.limits.tokens) return;
    compare("MlaPrefill " + sizes, [&](Rig& rig) { return mla.prefill(rig, prefill_); });
  }

  void window_attention(const WindowWorkload& call) {
    conformance::Window window{call, work_.fp8_cache};
    if (call.top_k > 0) window.top_k = kChosenKeys;
    const std::string sizes = fmt::format("({} heads of {}, ratio {}, {} cache)", call.heads,
                                          call.width, call.ratio, cache_name());
    const int64_t page_size = page_size_for(call.ratio);
    const WindowBatch decode({{1, 400}, kPadding, {2, 12}, {1, 2}}, page_size, call.window_tokens);
    compare("WindowStore " + sizes, [&](Rig& rig) { return window.store(rig, decode); });
    compare("WindowAttention " + sizes, [&](Rig& rig) { return window.attend(rig, decode); });
    window.heads = std::min<int64_t>(call.heads, 8);  // `reference` would take long over more.
    const WindowBatch prefill({{40, 280}}, page_size, call.window_tokens);
    compare("WindowAttention " + sizes, [&](Rig& rig) { return window.attend(rig, prefill); });
  }

  void pooling(const PoolWorkload& call) {
    const conformance::Pooling pooling{call, work_.fp8_cache};
    const std::string op =
        fmt::format("PoolKeys ({} series of {}, ratio {})", call.series, call.width, call.ratio);
    const int64_t page_size = page_size_for(call.ratio);
    for (const WindowBatch& batch :
         {WindowBatch({{1, 128}, kPadding, {1, 1}, {1, 130}}, page_size, 2),
          WindowBatch({{40, 141}, {3, 5}}, page_size, 2)}) {
      compare(op, [&](Rig& rig) { return pooling.pool(rig, batch); });
    }
  }

  void indexer(const IndexWorkload& call) {
    conformance::Indexer index{call};
    index.top_k = kChosenKeys;
    if (call.shortlist_blocks > 0) index.shortlist_blocks = kChosenKeys / call.block_keys + 2;
    const std::string sizes = fmt::format("({} heads of {})", index.heads, index.width);
    const auto ratio = static_cast<int32_t>(call.ratio);
    const int64_t page_size = ratio == 1 ? page_size_ : page_size_for(ratio);
    const Batch drafts{{{1, 140 * ratio}, kPadding, {2, 12}, {1, 2}}, page_size};
    const Batch one_token_each{{{1, 140 * ratio}, kPadding, {1, 12}, {1, 250 * ratio}}, page_size};
    compare("IndexStore " + sizes,
            [&](Rig& rig) { return index.store(rig, drafts, call.pairing); });
    for (const Batch* batch : {&drafts, &one_token_each}) {
      compare("IndexSelect " + sizes, [&](Rig& rig) { return index.select(rig, *batch, 4); });
    }
  }

  void grouped_attention(const GqaWorkload& call) {
    const conformance::Gqa gqa{call, work_.fp8_cache};
    const std::string sizes = fmt::format("({} heads of {} on {}, {} cache)", gqa.heads,
                                          gqa.head_dim, gqa.kv_heads, cache_name());
    if (gqa.norm_ranks > 0) {
      compare("QkSquares and QkNorm " + sizes, [&](Rig& rig) { return gqa.norm(rig, decode_); });
    }
    compare("GqaStore " + sizes, [&](Rig& rig) { return gqa.store(rig, decode_); });
    const Batch prompt({{kPromptTokens, kPromptTokens + 6}}, page_size_);
    for (const Batch* batch : {&decode_, rig_.device().is_host() ? &prefill_ : &prompt}) {
      compare("GqaAttention " + sizes, [&](Rig& rig) { return gqa.attend(rig, *batch); });
    }
  }

  // States are large, so the batches are small, and a CPU takes only a few heads.
  void recurrence(const DeltaWorkload& call) {
    conformance::Recurrence layer{call};
    if (rig_.device().is_host()) layer.key_heads = std::min<int64_t>(call.key_heads, 3);
    layer.heads = call.heads / call.key_heads * layer.key_heads;
    const std::string sizes =
        fmt::format("({} heads of {} x {})", call.heads, call.key_width, call.value_width);
    for (const StateBatch& batch : {StateBatch({{{1, 18}}, {kPadding}, {{1, 48}, 32}}, kStateBlock),
                                    StateBatch({{{53, 85}, 32, 3, true}}, 2 * kStateBlock)}) {
      compare("ShortConv " + sizes, [&](Rig& rig) { return layer.convolve(rig, batch); });
      compare("DeltaRule " + sizes, [&](Rig& rig) { return layer.advance(rig, batch); });
    }
  }

  void ngrams(const NgramWorkload& call) {
    const conformance::Ngrams memory{call, work_.streams, work_.hidden};
    compare(fmt::format("LookUpNgrams ({} heads of {})", call.heads, call.width),
            [&](Rig& rig) { return memory.look_up(rig, decode_); });
    compare(fmt::format("AddNgrams ({} streams of {})", work_.streams, work_.hidden),
            [&](Rig& rig) { return memory.add(rig, kRows); });
  }

  void routing(const MoeWorkload& call) {
    const conformance::Router router{call.routed_experts, call.top_k, call.rule,
                                     call.routes_by_token};
    const std::string sizes = fmt::format("({} of {} experts)", router.top_k, router.experts);
    compare("Route " + sizes, [&](Rig& rig) {
      conformance::Random random(1);
      const std::vector<float> logits = random.normals(kRows * router.experts);
      return router.route(rig, logits, random.normals(router.experts, 0.1F), {1});
    });
    const Shape<3> rows{kRows, router.top_k, call.experts.hidden};
    compare("Combine " + sizes,
            [&](Rig& rig) { return combine(rig, rows, conformance::Shared::kInPlace, 1); });
    if (call.experts.hidden != work_.hidden) return;
    compare("Combine and AddNorm " + sizes, [&](Rig& rig) { return combine_and_norm(rig, rows); });
  }

  // `reference` sorts the whole vocabulary, so a CPU's is cut short.
  void sampling() {
    const int64_t vocab =
        std::min(workload_for(plan_).vocab, rig_.device().is_host() ? 8192 : kGiB);
    const std::string sizes = fmt::format("(vocabulary {})", work_.vocab);
    const conformance::Draws draws = conformance::varied_draws(4, vocab, 5);
    compare("Sample " + sizes, [&](Rig& rig) { return draws.run(rig); });
    compare("Logprobs " + sizes, [&](Rig& rig) { return logprobs(rig, vocab, 5); });
    if (plan_.limits.mtp) compare("AcceptDrafts", accept_drafts);
    if (plan_.model.draft_model)
      compare("WidenLogits " + sizes, [&](Rig& rig) { return widen_logits(rig, vocab); });
  }

  bool rounds_rows() const {
    return rig_.precision().quantizes_activations && has_fp8_codes(plan_.model.quantization.stored);
  }

  // A page holds whole groups.
  int64_t page_size_for(int64_t ratio) const {
    return round_up(std::min<int64_t>(plan_.limits.page_size, 128), std::max<int64_t>(ratio, 1));
  }

  std::string_view cache_name() const {
    return work_.fp8_cache ? "FP8" : name_of(rig_.precision().cache);
  }

  const MemoryPlan& plan_;
  const Workload& work_;
  Rig rig_;
  Rig reference_;
  conformance::Mismatches found_;
  const int64_t page_size_ = std::min<int64_t>(plan_.limits.page_size, 64);
  // Enough keys to be split. Scenarios put a NaN in the last of several sequences.
  const Batch decode_{{{1, 140}, kPadding, {2, 12}, {1, 2}}, page_size_};
  const Batch prefill_{{{40, 70}}, page_size_};
};

}  // namespace

conformance::Mismatches check_kernels(const MemoryPlan& plan, std::unique_ptr<Device> device) {
  const conformance::Precision precision = conformance::precision_of(*device);
  return KernelChecks(plan, std::move(device), precision).run();
}

}  // namespace shoal::check
