#pragma once

#include "apps/router/json_outline.h"
#include "apps/router/options.h"
#include "apps/router/prefix_memory.h"
#include "net/http/live_ids.h"

// What the router reads in a generating request, and what it adds.
namespace shoal::router {

// Of the JSON text of the prompt, in whichever form it has.
std::vector<PromptBlock> prompt_blocks(std::string_view path, const JsonOutline& body);

bool wants_logprobs(const JsonOutline& body);

// Its `rid`s, which no one worker can compare with all others. A malformed one is left to the
// worker.
std::vector<http::LiveIds::Id> ids_of(const JsonOutline& body);

// The body with a new room on `prefill`, in place of any that the client named. A batch gets lists.
// Throws an Error for a batch that is too large.
std::string with_bootstrap(const JsonOutline& body, const WorkerSpec& prefill);
// Such a body, with the stored conversation that it continues.
std::string with_context(std::string_view body, std::string_view context);

}  // namespace shoal::router
