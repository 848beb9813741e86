#pragma once

#include <optional>

#include "base/error.h"
#include "request/output.h"
#include "text/output/reply_parser.h"

namespace shoal {

struct Grammar;

// What a route makes of the text, so that the check sees what the client does.
struct OutputParsing {
  ReasoningStart reasoning = ReasoningStart::kNever;
  std::string_view also_ends_reasoning;
  bool needs_a_call = false;
  bool finds_calls_in_reasoning = false;
  std::shared_ptr<const std::vector<ToolSignature>> tools;  // Null if there are none.
  const ReplyTags* tags = &kThinkTags;
};

// Checks an output that a stop has ended against the grammar's schemas: for what a grammar cannot
// enforce, and for a stop string that cut a value short. Any other output passes. `text` is the
// output's, less the stop token. The Error reads on from the path in its field().
std::optional<Error> check_output(const Grammar& grammar, const OutputParsing& parsing,
                                  const Output& output, std::string_view text);
// Without any, every output passes.
bool has_schemas(const Grammar& grammar);

}  // namespace shoal
