// A prefill and a decode scheduler, with pages copied between them at any later moment.

#include <gtest/gtest.h>

#include <random>

#include "base/window_pages.h"
#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

class DisaggregatedRun {
 public:
  struct Coverage {
    int64_t finished = 0;
    int64_t late_copies = 0;  // Into the pages of a cancelled request.
    int64_t preempted = 0;
    int64_t reused = 0;
    int64_t voided = 0;
    int64_t preempted_senders = 0;
    int64_t window_copies = 0;
    int64_t slot_copies = 0;
    int64_t loaded = 0;
    std::array<int64_t, 3> spared{};  // Pages that did not move: plain, windowed and recurrent.
    int64_t loaded_by_decode = 0;
  };

  DisaggregatedRun(uint64_t seed, bool with_tiers) : random_(seed), with_tiers_(with_tiers) {}

  void run(Coverage& seen) {
    for (int turn = 0; turn < 600; ++turn) act(seen, true);
    for (int turn = 0; turn < 100'000 && is_busy(); ++turn) act(seen, false);
    EXPECT_EQ(prefill_.free_pages(), prefill_pages_);
    EXPECT_EQ(decode_.free_pages(), decode_pages_);
    EXPECT_EQ(prefill_.load().held_window_pages + decode_.load().held_window_pages, 0);
    EXPECT_EQ(prefill_.load().held_slots + decode_.load().held_slots, 0);
    EXPECT_EQ(decode_.load().held_host_pages + decode_.load().held_checkpoints, 0);
    seen.loaded += prefill_.load().loaded_pages;
    seen.loaded_by_decode += decode_.load().loaded_pages;
    seen.preempted_senders += prefill_.load().preemptions;
    for (const auto& [id, request] : requests_) {
      const Output& output = decode_.output(id);
      std::vector<TokenId> expected = HashModel::expected(request).tokens;
      if (!output.finish) expected.resize(std::min(expected.size(), output.tokens.size()));
      EXPECT_EQ(output.tokens, expected);
      EXPECT_TRUE(output.finish || cancelled_.contains(id));
      seen.finished += output.finish ? 1 : 0;
      seen.preempted += output.preemptions > 0 ? 1 : 0;
      seen.reused += output.cached_tokens > 0 ? 1 : 0;
    }
  }

 private:
  struct Transfer {
    RequestId sender{};
    PageLists into;
    PageLists from;
    size_t copied = 0;
    size_t windows_copied = 0;
    size_t slots_copied = 0;
  };

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  SchedulerOptions options(int64_t pages, bool decodes) {
    const bool prefix_cache = !decodes || between(0, 3) > 0;
    const int64_t least = least_window_pages(window_tokens_, page_size_);
    const bool has_tiers = with_tiers_ && prefix_cache;
    return {.pages = pages,
            .page_size = page_size_,
            .max_running = between(1, 6),
            .prefill_tokens = between(1, longest_prompt_),
            .prefix_cache = prefix_cache,
            .caches_only_received = decodes && between(0, 2) == 0,
            .headroom_tokens = 0,
            .preemption_margin = 0,
            .drafts = drafts_,
            .window_tokens = window_tokens_,
            .window_pages = between(least, 5 * least),
            .recurrent = recurrent_,
            .checkpoints = recurrent_ && prefix_cache ? between(0, 6) : 0,
            .host = has_tiers ? HostTierOptions{3 * pages, 10 * least, 8, between(1, 3),
                                                static_cast<WritePolicy>(between(0, 2))}
                              : HostTierOptions{},
            .disk = {.ranks = has_tiers && !decodes ? between(0, 1) : 0},
            .stages = between(1, between(1, 4))};
  }

  bool is_busy() const {
    const auto has_work = [](const SchedulerLoad& load) {
      return load.running + load.waiting + load.steps_in_flight > 0;
    };
    return !transfers_.empty() || has_work(prefill_.load()) || has_work(decode_.load());
  }

  void act(Coverage& seen, bool with_clients) {
    const int64_t roll = between(with_clients ? 0 : 8, 99);
    Simulation& side = roll % 2 == 0 ? prefill_ : decode_;
    if (roll < 6) {
      Request request{.sampling = {.max_new_tokens = between(0, 11), .seed = random_()}};
      for (int64_t left = between(1, longest_prompt_); left > 0; --left)
        request.prompt.push_back(between(0, recurrent_ ? 60 : 9) == 0 ? 1 : 2);
      if (between(0, 5) == 0) request.prompt.back() = HashModel::kBadToken;
      if (!requests_.empty() && between(0, 2) == 0) continue_conversation(request);
      request.priority = between(0, highest_priority_);
      requests_[decode_.submit(request, DisaggregationRole::kReceives)] = request;
    } else if (roll < 8 && !transfers_.empty()) {
      const auto& [id, transfer] = *pick_transfer();
      cancelled_.insert(id);
      decode_.cancel(id);
      prefill_.cancel(transfer.sender);
      prefill_.apply(Unpinned{transfer.sender});
    } else if (roll == 8 && with_clients && !requests_.empty()) {
      const RequestId id = std::prev(requests_.end())->first;  // It may have no pages yet.
      if (!transfers_.contains(id) && cancelled_.insert(id).second) decode_.cancel(id);
    } else if (roll < 35 && !transfers_.empty()) {
      advance(pick_transfer(), seen);
    } else if (roll < 70 || side.load().steps_in_flight == 0) {
      side.launch_step();
    } else if (roll > 97 && with_clients) {
      side.lose_steps();
    } else {
      side.finish_step();
    }
    take_pinned();
  }

  // Its prompt then starts with an earlier one and its reply.
  void continue_conversation(Request& request) {
    const RequestId earlier{between(0, std::ssize(requests_) - 1)};
    std::vector<TokenId> text = requests_.at(earlier).prompt;
    std::ranges::copy(decode_.output(earlier).tokens, std::back_inserter(text));
    std::copy_n(text.begin(), std::min(text.size(), request.prompt.size()), request.prompt.begin());
  }

  std::map<RequestId, Transfer>::iterator pick_transfer() {
    return std::next(transfers_.begin(), between(0, std::ssize(transfers_) - 1));
  }

  void take_pinned() {
    for (const PinnedPages& pinned : decode_.take_pinned()) {
      Request request = requests_.at(pinned.id);
      request.sampling.max_new_tokens = std::min<int64_t>(request.sampling.max_new_tokens, 1);
      const RequestId sender = prefill_.submit(request, DisaggregationRole::kSends);
      EXPECT_LT(pinned.pages.cached, std::ssize(pinned.pages.full));
      transfers_[pinned.id] = {sender, pinned.pages};
      receivers_[sender] = pinned.id;
    }
    for (const PinnedPages& pinned : prefill_.take_pinned()) {
      PageLists& from = transfers_.at(receivers_.at(pinned.id)).from;
      std::ranges::copy(pinned.pages.full, std::back_inserter(from.full));
      std::ranges::copy(pinned.pages.window, std::back_inserter(from.window));
      std::ranges::copy(pinned.pages.slots, std::back_inserter(from.slots));
    }
  }

  // Copies go on after a cancellation, from pages that may hold anything by then.
  void advance(std::map<RequestId, Transfer>::iterator entry, Coverage& seen) {
    auto& [id, transfer] = *entry;
    if (transfer.copied < transfer.from.full.size()) {
      if (std::cmp_less(transfer.copied, transfer.into.cached)) {
        ++seen.spared.at(recurrent_ ? 2 : window_tokens_ > 0 ? 1 : 0);
      } else {
        decode_.model().copy_page(prefill_.model(), transfer.from.full[transfer.copied],
                                  transfer.into.full.at(transfer.copied));
      }
      ++transfer.copied;
      seen.late_copies += cancelled_.contains(id) ? 1 : 0;
      return;
    }
    if (const size_t next = transfer.windows_copied; next < transfer.from.window.size()) {
      decode_.model().copy_window_page(prefill_.model(), transfer.from.window[next],
                                       transfer.into.window.at(next));
      ++transfer.windows_copied;
      ++seen.window_copies;
      return;
    }
    if (transfer.slots_copied < transfer.from.slots.size()) {
      decode_.model().copy_recurrence(prefill_.model(), transfer.from.slots[0],
                                      transfer.into.slots.at(0));
      ++transfer.slots_copied;
      ++seen.slot_copies;
      return;
    }
    const std::optional<Finish>& sent = prefill_.output(transfer.sender).finish;
    if (sent && sent->reason == Finish::Reason::kFailed) {
      EXPECT_EQ(HashModel::expected(requests_.at(id)).finish->reason, sent->reason);
      cancelled_.insert(id);
      decode_.cancel(id);
      prefill_.apply(Unpinned{transfer.sender});
    }
    if (!cancelled_.contains(id)) {
      if (transfer.copied < transfer.into.full.size()) return;
      EXPECT_EQ(transfer.from.window.size(), transfer.into.window.size());
      EXPECT_EQ(transfer.from.slots.size(), transfer.into.slots.size());
      prefill_.apply(Unpinned{transfer.sender});
      seen.voided += prefill_.output(transfer.sender).pages_void ? 1 : 0;
      decode_.apply(Received{id, prefill_.output(transfer.sender)});
    }
    decode_.apply(Unpinned{id});
    transfers_.erase(entry);
  }

  std::mt19937_64 random_;
  bool with_tiers_;
  bool recurrent_ = between(0, 2) == 0;
  int64_t page_size_ = recurrent_ ? kStateBlock : between(1, 4);
  int64_t longest_prompt_ = recurrent_ ? 3 * kStateBlock + 2 : 12;
  DraftOptions drafts_ = between(0, 1) == 0 ? DraftOptions{} : DraftOptions{2, between(0, 3)};
  int64_t window_tokens_ = between(0, 1) * between(1, 6);
  int64_t highest_priority_ = between(0, 2);
  int64_t decode_pages_ = recurrent_ ? 10 : 24;
  int64_t prefill_pages_ = between(ceil_div(longest_prompt_ + 1, page_size_), decode_pages_);
  Simulation prefill_{options(prefill_pages_, false)};
  Simulation decode_{options(decode_pages_, true)};
  std::map<RequestId, Request> requests_;
  std::map<RequestId, Transfer> transfers_;
  std::map<RequestId, RequestId> receivers_;
  std::set<RequestId> cancelled_;
};

TEST(DisaggregationRole, GivesEveryRequestItsOwnTokensAndBothSidesEveryPageBack) {
  DisaggregatedRun::Coverage seen;
  for (uint64_t seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    DisaggregatedRun(seed, seed >= 2000).run(seen);
  }
  EXPECT_GT(std::min({seen.finished, seen.late_copies, seen.preempted, seen.reused,
                      seen.preempted_senders, seen.window_copies, seen.slot_copies, seen.loaded}),
            100);
  EXPECT_GT(std::min(std::ranges::min(seen.spared), seen.loaded_by_decode), 100);
  EXPECT_GT(seen.voided, 10);
}

TEST(DisaggregationRole, NoTransferRestsOnPagesThatAStepMayYetFailToWrite) {
  Simulation decode({.pages = 8, .page_size = 4, .max_running = 2, .prefill_tokens = 16});
  const RequestId writer = decode.submit(counting(9, 1));
  decode.submit(counting(10, 1), DisaggregationRole::kReceives);
  ASSERT_NE(decode.launch_step(), nullptr);
  EXPECT_TRUE(decode.take_pinned().empty());
  decode.cancel(writer);
  decode.lose_steps();
  decode.run_until_idle();
  EXPECT_EQ(decode.take_pinned().at(0).pages.cached, 0);
}

// Serves the request with the pages of a prefill server that has nothing cached. Gives how many of
// them the decode server did not need.
int64_t pages_spared(Simulation& decode, SchedulerOptions options, const Request& request) {
  const RequestId id = decode.submit(request, DisaggregationRole::kReceives);
  decode.run_until_idle();
  const PageLists into = decode.take_pinned().at(0).pages;

  options.caches_only_received = false;
  Simulation prefill(options);
  Request first = request;
  first.sampling.max_new_tokens = 1;
  const RequestId sender = prefill.submit(first, DisaggregationRole::kSends);
  prefill.run_until_idle();
  const PageLists from = prefill.take_pinned().at(0).pages;
  for (size_t i = into.cached; i < into.full.size(); ++i)
    decode.model().copy_page(prefill.model(), from.full.at(i), into.full[i]);
  for (size_t i = 0; i < into.window.size(); ++i)
    decode.model().copy_window_page(prefill.model(), from.window.at(i), into.window[i]);
  for (const PageId slot : into.slots)
    decode.model().copy_recurrence(prefill.model(), from.slots.at(0), slot);

  decode.apply(Received{id, prefill.output(sender)});
  decode.run_until_idle();
  EXPECT_EQ(decode.output(id).tokens, HashModel::expected(request).tokens);
  return into.cached;
}

TEST(DisaggregationRole, OnlyATurnsNewPagesMoveWithEveryKindOfStateAndFromEitherTier) {
  for (int bits = 0; bits < 16; ++bits) {
    SCOPED_TRACE(bits);
    const bool has_host = (bits & 8) != 0;
    const SchedulerOptions options{.pages = 8,
                                   .page_size = 16,
                                   .max_running = 2,
                                   .prefill_tokens = 128,
                                   .caches_only_received = (bits & 4) != 0,
                                   .window_tokens = (bits & 1) != 0 ? 20 : 0,
                                   .window_pages = (bits & 1) != 0 ? 12 : 0,
                                   .recurrent = (bits & 2) != 0,
                                   .host = {.pages = has_host ? 32 : 0, .step_pages = 2}};
    Simulation decode(options);
    Request turn = counting(3 * 16 + 5, 32);
    EXPECT_EQ(pages_spared(decode, options, turn), 0);
    if (has_host) pages_spared(decode, options, counting(7 * 16 + 5, 1, 1000));
    std::ranges::copy(HashModel::expected(turn).tokens, std::back_inserter(turn.prompt));
    const int64_t repeated = options.caches_only_received ? 3 : 5;
    EXPECT_EQ(pages_spared(decode, options, turn), repeated);
    EXPECT_EQ(decode.load().loaded_pages, has_host ? repeated : 0);
  }
}

// Its later pins hold its last pages alone. Were those in the tree, they would outlast their
// ancestors there, and vouch for them to a waiting request.
TEST(DisaggregationRole, ASenderThatGaveUpItsPinLeavesNoPagesWithoutTheirAncestors) {
  Simulation sim({.pages = 6,
                  .page_size = 4,
                  .max_running = 4,
                  .prefill_tokens = 8,
                  .headroom_tokens = 0,
                  .preemption_margin = 0});
  const RequestId sender = sim.submit(counting(17, 1), DisaggregationRole::kSends);
  sim.launch_step();
  sim.finish_step();
  sim.run_alone(with_priority(1, counting(21, 1, 100)));
  ASSERT_TRUE(sim.output(sender).pages_void);

  const Request same_prefix = counting(21, 2);
  const RequestId waiting = sim.submit(same_prefix);
  ASSERT_EQ(sim.launch_step(), nullptr);
  sim.run_alone(with_priority(1, counting(9, 1, 200)));
  sim.apply(Unpinned{sender});
  sim.run_until_idle();
  EXPECT_EQ(sim.output(waiting).tokens, HashModel::expected(same_prefix).tokens);
  EXPECT_EQ(sim.output(waiting).cached_tokens, 0);
}

}  // namespace
}  // namespace shoal
