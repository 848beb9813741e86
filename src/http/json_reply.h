#pragma once

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "http/message.h"

namespace shoal::http {

using Json = nlohmann::ordered_json;

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& value);
Piece json_piece(const Json& value, int status = 200);

int http_status(ErrorKind kind);

// {"object": "error", "message", "type", "param", "code"}, as SGLang's OpenAI routes give it, and
// the same again under "error", where its native routes and OpenAI's clients look.
Json error_body(const Error& error, int status);
Piece error_piece(const Error& error, std::optional<int> status = {});

}  // namespace shoal::http
