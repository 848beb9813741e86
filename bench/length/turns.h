#pragma once

// What a conversation's turns cost a server and a router, stage by stage and through HTTP.

#include <random>

#include "bench/host/server.h"
#include "bench/length/costs.h"

namespace shoal::bench {

class Turns {
 public:
  // `folder` has the tokenizer and the chat template. Make it before any thread.
  Turns(const std::filesystem::path& folder, int64_t longest_prompt);

  // Each starts a conversation of about so many tokens, and then adds 100 to it.
  Costs by_stage(int64_t tokens);
  Costs through_http(int64_t tokens, bool routed);

 private:
  std::array<std::string, 2> draw_bodies(int64_t tokens);
  std::string draw_text(int64_t tokens);

  const Tokenizer tokenizer_;
  std::vector<std::string> prose_;  // Words, each after a space.
  std::vector<int64_t> prose_tokens_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): runs are to be alike.
  StandIn model_;
  Child ranks_;
  Child router_;
  HostServer server_;
  uint16_t router_port_;
};

}  // namespace shoal::bench
