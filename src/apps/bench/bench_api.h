#pragma once

#include <nlohmann/json.hpp>

#include "apps/bench/bench_workload.h"
#include "base/ids.h"

// How `shoal bench` asks for a stream in each API, and what it reads in the events.
namespace shoal::client {

enum class Api { kNative, kCompletions, kChat };

const char* route_of(Api api);
// Throws an Error if the API cannot take such a prompt.
void check_form(Api api, PromptForm form);

struct Asking {
  Api api = Api::kNative;
  std::string model;
  bool ignore_eos = true;
  nlohmann::json extra = nlohmann::json::object();  // A merge patch for each body.
};

std::string body_of(const BenchRequest& request, const Asking& asking);

struct BenchEvent {
  // These three are the request's totals so far, where the server gives them.
  std::optional<int64_t> prompt_tokens;
  std::optional<int64_t> cached_tokens;
  std::optional<int64_t> new_tokens;
  bool has_choice = false;  // False for an event that only gives the usage.
  bool has_text = false;
  bool finishes = false;
};

// A reply, gathered for its session's next turn.
struct BenchReply {
  std::vector<TokenId> tokens;  // From the native route.
  std::string text;             // From OpenAI's, without the reasoning.
};

// Throws an Error if the event reports a failure, or cannot be read. `reply` may be null.
BenchEvent read_event(Api api, std::string_view data, BenchReply* reply);

// A later turn with its whole prompt: that of `last`, the reply to that, and then its own.
BenchRequest continued(Api api, const BenchRequest& last, const BenchReply& reply,
                       BenchRequest turn);

}  // namespace shoal::client
