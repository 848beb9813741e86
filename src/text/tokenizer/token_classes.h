#pragma once

#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace shoal {

// Numbers the tokens from 0, in the order of their ids, so that those are equal which differ only
// in case, accents, compatibility forms or white space. Engram's hashes were trained on these.
std::vector<int32_t> token_classes(const Tokenizer& tokenizer);

}  // namespace shoal
