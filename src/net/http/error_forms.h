#pragma once

// How each API reports an error. Servers and the router write the same ones.

#include "net/http/json_reply.h"

namespace shoal::http {

enum class ErrorForm {
  kOpenAi,     // error_body. A stream sends it as an unnamed event, and then [DONE].
  kResponses,  // error_body. A stream sends it within a numbered event named `error`.
  kAnthropic,  // A body of its own, which is also the data of an event named `error`.
};

ErrorForm error_form_of(std::string_view path);
Piece error_piece(ErrorForm form, const Error& error, std::optional<int> status = {});

// The events that report `body`, an error in that form, after a stream's `earlier` events.
std::string error_events(ErrorForm form, std::string_view body, int64_t earlier);

// The status that one of Anthropic's types of error stands for.
std::optional<int> status_of_anthropic_error(std::string_view type);

}  // namespace shoal::http
