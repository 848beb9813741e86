#pragma once

#include "server/dialects/common/dialect.h"

namespace shoal::api {

extern const Dialect kOpenAiResponses;

http::Piece count_input_tokens(const Service& service, const Field& body, MemoryClaim& memory);

// Answers for a stored response. `path` is its id, and perhaps more.
http::Piece stored_response(const Service& service, const http::Request& request,
                            std::string_view path);

}  // namespace shoal::api
