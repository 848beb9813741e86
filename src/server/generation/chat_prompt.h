#pragma once

#include "server/generation/generation_request.h"
#include "server/generation/parsed_reply.h"

namespace shoal::api {

struct RenderedChat {
  MarkedText prompt;  // Only its end, if it came as tokens.
  ReplySyntax syntax;
  std::set<TokenId> markers;  // The special tokens that the reply's parser must see.
};

// Respells the conversation, if need be, until its template shows all of it. Throws an Error for a
// part that would not reach the model. It uses up `chat.input`.
RenderedChat render_chat(const Service& service, Conversation& chat, const std::string& field,
                         const std::optional<Constraint>& constraint);

// Enough of a prompt's end to tell whether it opens the reasoning.
std::string tail_of(const Tokenizer& tokenizer, std::span<const TokenId> prompt);

}  // namespace shoal::api
