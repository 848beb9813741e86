#pragma once

#include "cluster/rank/rank.h"
#include "server/app/server_options.h"
#include "server/service/service.h"

namespace shoal {

// What a model's files say about its text, once the flags have had their say.
struct TextModel {
  std::optional<Tokenizer> tokenizer;  // Unset with --skip-tokenizer-init.
  std::optional<ChatTemplate> chat_template;
  std::vector<TokenId> eos_tokens;
  SamplingParams chat_defaults;
  api::ReplyOptions replies;
};

// Throws an Error for a file that a server could not use. It fetches no weights.
TextModel load_text_model(const Invocation& call, const ServerOptions& server,
                          const ModelConfig& model);

}  // namespace shoal
