#include <gmock/gmock.h>

#include "cluster/control/handshake.h"
#include "cluster/sample_step.h"

namespace shoal::cluster {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ControlMessages, AStepArrivesWholeAndLaterOnesLeaveItsRequestOut) {
  StepReceiver receiver(kBounds);
  StepPlan sent = sample_step();
  for (int round = 0; round < 2; ++round, sent.rows[0].request = nullptr) {
    StepPlan step = std::get<StepPlan>(decode_message(encode_message(sent)));
    receiver.complete(step);
    EXPECT_EQ(encode_message(step), encode_message(sample_step()));
    EXPECT_EQ(step.rows.at(0).request->sampling.logit_bias.at(3), -1.5F);
  }
}

TEST(ControlMessages, OneThatIsCutShortOrRunsOnIsRefused) {
  const std::string bytes = encode_message(sample_step());
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_THROW(decode_message(bytes.substr(0, length)), Error) << length;
  }
  EXPECT_THROW(decode_message(bytes + '\0'), Error);
}

TEST(ControlMessages, AStepOutOfBoundsIsRefusedByItsPart) {
  const std::map<std::string, void (*)(StepRow&)> spoilers{
      {"a request index", [](StepRow& row) { row.request_index = 4; }},
      {"a token", [](StepRow& row) { row.tokens[0] = TokenRef::known(100); }},
      {"drafts", [](StepRow& row) { row.drafts = {1}; }},
      {"window pages", [](StepRow& row) { row.window_pages.resize(2); }},
      {"a position", [](StepRow& row) { row.first_position = 49; }},
      {"a scored position", [](StepRow& row) { row.scored = 3; }},
      {"a request", [](StepRow& row) { row.request = std::make_shared<Request>(Request{{-1}}); }}};
  for (const auto& [part, spoil] : spoilers) {
    StepPlan step = sample_step();
    spoil(step.rows[0]);
    EXPECT_THAT([&] { StepReceiver(kBounds).complete(step); },
                ThrowsMessage<Error>(HasSubstr(part)));
  }
}

// Any two versions must be able to read it, to tell each other that they differ.
TEST(ControlMessages, HelloKeepsItsForm) {
  using namespace std::string_literals;
  const std::string one = "\1\0\0\0\0\0\0\0"s;
  EXPECT_EQ(encode_message(Hello{false, 1, "h", {{"k", "v"}}}),
            "\0\0"s + one + one + "h" + one + one + "k" + one + "v");
}

TEST(Handshake, TrustsOnlyTheSameSecretAndNoReplay) {
  Handshake listener("tiger", true);
  Handshake caller("tiger", false);
  const std::string answer = *caller.receive(*listener.opening());
  caller.receive(*listener.receive(answer));
  EXPECT_TRUE(listener.done() && caller.done());

  EXPECT_THROW(Handshake("tiger", true).receive(answer), Error);
  Handshake other("lion", true);
  EXPECT_THROW(other.receive(*Handshake("tiger", false).receive(*other.opening())), Error);

  // A false leader cannot pass by sending the caller's own proof back.
  Handshake wary("tiger", false);
  const std::string proof = wary.receive(*other.opening())->substr(other.opening()->size());
  EXPECT_THROW(wary.receive(proof), Error);
}

}  // namespace
}  // namespace shoal::cluster
