#pragma once

// The fields that SGLang's and OpenAI's routes share.

#include "request/endpoints.h"
#include "server/dialects/common/dialect.h"
#include "server/generation/prepare.h"

namespace shoal::api {

// What differs between routes in how sampling is asked for.
struct SamplingFieldNames {
  const char* max_tokens;
  const char* min_tokens;
  const char* seed;
  std::optional<int64_t> usual_max_tokens;  // Unset: as many as fit.
  SamplingParams defaults;
  const char* stop = "stop";
};

// Refuses the fields that the endpoint would not honour, and reads those of the whole request.
ParsedRequest begin_request(const Service& service, const Field& body, Endpoint endpoint);
// Once it has its prompts.
void end_request(const Service& service, const Field& body, GenerationRequest& request);

// A prompt given as text or as token ids.
Named<Prompt::Content> read_prompt(const Service& service, const Field& prompt);
std::vector<TokenId> read_token_ids(const Service& service, const Field& list, int64_t limit);
// Splits a field that holds one prompt or a list of them.
std::vector<Field> split_prompts(const Field& prompts);
bool is_batch(const Field& prompts);

std::shared_ptr<OutputSettings> read_output(const Service& service, const Field& params,
                                            const SamplingFieldNames& names);

// The same for an agent's API, where the output also ends at the end of the context. `formats` are
// its places for a response_format.
std::shared_ptr<OutputSettings> read_agent_output(const Service& service, const Field& body,
                                                  const char* max_tokens, const char* stop,
                                                  std::initializer_list<Field> formats);

// A short string, such as an id.
std::string read_label(const Field& field, const std::string& fallback);
// For a field that has one value for all prompts, or a list with one for each.
Field of_prompt(const Field& field, int64_t prompt, const std::vector<Prompt>& prompts);

std::string read_cache_salt(const Field& salt, const Field& extra_key);
int64_t max_top_logprobs(const Service& service);

}  // namespace shoal::api
