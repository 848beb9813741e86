#pragma once

#include "api/fields.h"

namespace shoal::api {

int http_status(ErrorKind kind);

// {"object": "error", "message", "type", "param", "code"}, as SGLang's OpenAI routes give it, and
// the same again under "error", where its native routes and OpenAI's clients look.
Json error_body(const Error& error, int status);

inline http::Piece error_piece(const Error& error, std::optional<int> status = {}) {
  const int code = status.value_or(http_status(error.kind()));
  return json_piece(error_body(error, code), code);
}

}  // namespace shoal::api
