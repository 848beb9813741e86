#pragma once

#include "server/dialects/common/dialect.h"

namespace shoal::api {

extern const Dialect kAnthropicMessages;

http::Piece count_message_tokens(const Service& service, const Field& body, MemoryClaim& memory);

}  // namespace shoal::api
