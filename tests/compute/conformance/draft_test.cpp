#include <gmock/gmock.h>

#include "compute/conformance/fixture.h"

namespace shoal::conformance {
namespace {

using testing::ElementsAre;

TEST_P(Contract, AcceptDraftsMovesTheNextPassesPastTheDraftsThatMatch) {
  constexpr int64_t kRows = 4;
  std::optional<Rig> rig = open(workload_of(9));
  std::vector<StepToken> tokens;
  for (const TokenId id : {9, 1, 2, 9, 3, 4, 9, 5, 6}) tokens.push_back({TokenRef::known(id)});
  // All match, the first matches, only the second matches, and padding.
  const std::vector<DraftedRow> rows{{0, 1, 2}, {3, 4, 2}, {6, 7, 2}, {}};
  const std::vector<TokenId> sampled{0, 1, 2, 10, 3, 11, 7, 12, 6, 7};

  std::vector<StepToken> next_tokens(kRows - 1, {{}, 3, 5 * 4 + 3, 1 * 4 + 3});
  std::vector<Sequence> next_sequences(kRows - 1, {0, 1, 4, 1});
  std::vector<SamplingRow> next_sampling(kRows - 1, {.request_index = 0, .length = 4});
  next_tokens.emplace_back();
  next_sequences.push_back({0, 1, 0, 0});
  next_sampling.emplace_back();
  const AcceptDrafts op{.rows = rig->list(rows),
                        .tokens = rig->list(tokens),
                        .sampled = rig->list(sampled),
                        .pages = rig->list<PageId>({PageId{8}, PageId{5}, PageId{2}}),
                        .page_size = 4,
                        .last_kept = rig->integers<1>({kRows}),
                        .next_tokens = {rig->list(next_tokens).data, {1, kRows}},
                        .next_sequences = {rig->list(next_sequences).data, {1, kRows}},
                        .next_sampling = {rig->list(next_sampling).data, {1, kRows}},
                        .window_pages = rig->list<PageId>({PageId{9}, PageId{1}, PageId{7}})};
  rig->run(op);

  EXPECT_THAT(rig->read("last kept", op.last_kept).values, ElementsAre(2, 4, 6, 0));
  std::vector<std::array<int64_t, 6>> moved(kRows);
  for (int64_t r = 0; r < kRows; ++r) {
    const StepToken token = rig->fetch(op.next_tokens[0])[r];
    moved[r] = {token.position,
                token.slot,
                token.window_slot,
                rig->fetch(op.next_sequences[0])[r].length,
                rig->fetch(op.next_sampling[0])[r].length,
                token.token.resolve(sampled.data())};
  }
  EXPECT_THAT(moved, ElementsAre(ElementsAre(5, 9, 29, 6, 6, 10), ElementsAre(4, 8, 28, 5, 5, 11),
                                 ElementsAre(3, 23, 7, 4, 4, 12), ElementsAre(0, 0, 0, 0, 0, 0)));
}

}  // namespace
}  // namespace shoal::conformance
