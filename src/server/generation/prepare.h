#pragma once

#include "server/generation/generation_request.h"
#include "server/generation/reply_writer.h"
#include "text/grammar/output_check.h"

namespace shoal::api {

inline constexpr int64_t kMaxChoices = 128;     // Of one prompt.
inline constexpr int64_t kMaxSequences = 4096;  // Of one request.

struct GrammarSource {
  std::string text;   // For the compiler.
  std::string field;  // For errors.
  OutputParsing parsing;
};

// One sequence to generate.
struct SequenceRequest {
  std::string id;
  Request request;
  TextOptions text;
  std::shared_ptr<const PreparedPrompt> prompt;
  std::optional<int64_t> group;
  std::optional<BootstrapInfo> bootstrap;
  std::shared_ptr<const GrammarSource> grammar;
  std::shared_ptr<GrammarMatcher> matcher;  // Once that is compiled.
  // Of a resumed stream: what the client has of it, with no text, and whether an abort of it has
  // passed the router.
  std::optional<Output> sent;
  bool is_aborted = false;
  std::vector<WeightSpan> sent_versions;
  std::shared_ptr<const AdapterLease> adapter;
};

// Where a resumed stream stands, apart from its sequences.
struct Resumption {
  int64_t events = 0;  // If the dialect numbers them.
  double seconds = 0;  // Since the request came to the router.
};

struct PreparedRequest {
  std::vector<SequenceRequest> sequences;
  bool stream = false;
  std::string request_id;
  std::string left_out;
  MemoryClaim memory;       // Covers the first log-probabilities and experts,
  int64_t fixed_bytes = 0;  // and this much that is there from the start.
  Origin origin;
  bool is_routed = false;  // By a router that wants its journal, and can take it elsewhere.
  std::optional<Resumption> resumption;
};

// Renders and tokenises the prompts, fits them into the context, and checks every limit and the
// price before it copies anything for a choice. Throws an Error that names the field. `memory`
// covers `request` at first.
PreparedRequest prepare(const Service& service, GenerationRequest request, MemoryClaim memory);

// The tokens of a conversation's prompt, even if that is longer than the context.
int64_t count_prompt_tokens(const Service& service, Named<Prompt::Content> chat,
                            const std::optional<Constraint>& constraint,
                            std::string_view cache_salt, MemoryClaim& memory);

// What holding an Output's tokens, text and scores takes.
int64_t held_bytes(const Output& output);

}  // namespace shoal::api
