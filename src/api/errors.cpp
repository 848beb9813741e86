#include "api/errors.h"

namespace shoal::api {

int http_status(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalid:
      return 400;
    case ErrorKind::kNotFound:
      return 404;
    case ErrorKind::kUnavailable:
      return 503;
    case ErrorKind::kFailed:
      break;
  }
  return 500;
}

Json error_body(const Error& error, int status) {
  const char* type = status == 401   ? "AuthenticationError"
                     : status == 404 ? "NotFoundError"
                     : status == 503 ? "ServiceUnavailableError"
                     : status >= 500 ? "InternalServerError"
                                     : "BadRequestError";
  Json body{{"object", "error"},
            {"message", error.one_line()},
            {"type", type},
            {"param", error.field().empty() ? Json() : Json(error.field())},
            {"code", status}};
  body["error"] = Json(body);
  return body;
}

}  // namespace shoal::api
