#pragma once

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_model.h"

namespace shoal {

// Appends the tokens of valid UTF-8 to `ids`.
void encode_text(const TokenizerModel& model, const MarkedText& text, const EncodeLimits& limits,
                 std::optional<TokenCache::Path> cache, std::vector<TokenId>& ids);

}  // namespace shoal
