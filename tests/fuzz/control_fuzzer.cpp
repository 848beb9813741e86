// What a stranger can send before it is trusted, and what a peer can send afterwards.

#include "cluster/handshake.h"
#include "cluster/remote_steps.h"
#include "fuzz/harness.h"

namespace shoal::fuzz {

void try_input(std::string_view input) {
  if (input.starts_with('H')) {
    cluster::Handshake handshake("secret", input.size() % 2 == 0);
    for (const std::string_view part : split_parts(input.substr(1), 2)) {
      handshake.receive(part);
      SHOAL_CHECK(!handshake.done());
    }
    return;
  }
  cluster::Message message = cluster::decode_message(input);
  const std::string bytes = cluster::encode_message(message);
  SHOAL_CHECK(cluster::encode_message(cluster::decode_message(bytes)) == bytes);

  auto* step = std::get_if<StepPlan>(&message);
  if (step == nullptr) return;
  cluster::StepReceiver({.vocab = 100, .longest_request = 50, .seats = 4, .tokens = 64})
      .complete(*step);
  const std::array<TokenId, 4> sampled_by_seat{};
  for (const StepRow& row : step->rows) {
    for (const TokenRef token : row.tokens)
      SHOAL_CHECK(token.resolve(sampled_by_seat.data()) < 100);
    for (int64_t i = 0; i < row.scored; ++i) {
      SHOAL_CHECK(row.request->prompt.at(row.first_scored + i) < 100);
    }
  }
}

}  // namespace shoal::fuzz
