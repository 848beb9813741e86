#pragma once

#include "runtime/step/kv_transfer.h"
#include "text/grammar/matcher.h"
#include "text/output/output_text.h"

namespace shoal {

// A LoRA adapter's place on the ranks, which is its own for as long as anything points to this.
struct AdapterLease {
  int64_t slot = 0;
  std::optional<Error> revoked;  // Under the engine's lock.
};

struct EngineRequest {
  std::string name;  // What abort() knows it by.
  Request request;
  std::optional<OutputText> text;  // Without it, Outputs carry ids alone.
  bool keep_stop_token_text = false;
  std::optional<int64_t> group;  // While that one is lost, another takes its place.
  std::shared_ptr<GrammarMatcher> grammar;
  std::optional<BootstrapInfo> bootstrap;
  // Gets every Output, the last with a Finish, unless the request is cancelled. One request's calls
  // come one at a time. Its group's other requests wait meanwhile, so it must be quick, and it must
  // not call the engine.
  std::function<void(Output)> sink;
  // If set, it is told the group when the request first leaves the queue, under the same rules.
  std::function<void(int64_t)> on_start;
  // What it gave on another server, with no text and no Finish, and no id past the vocabulary. The
  // sink gets these first, as if they had just been drawn, up to any that ends the request.
  std::vector<Output> earlier;
  std::shared_ptr<const AdapterLease> adapter;  // Or null.
};

}  // namespace shoal
