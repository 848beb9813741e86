#pragma once

#include "server/dialects/common/dialect.h"

namespace shoal::api {

// Writes streams and errors as SGLang and OpenAI do: unnamed events, and then [DONE].
class DataStreamWriter : public ReplyWriter {
 public:
  http::Piece refusal(const Error& error) final { return error_piece(error); }
  void finish(std::span<const Choice> /*choices*/, LazyJson& out) override {
    out.append("data: [DONE]\n\n");
  }
  void fail(const Error& error, LazyJson& out) final {
    send(error_body(error, http_status(error.kind())), out);
    DataStreamWriter::finish({}, out);
  }

 protected:
  static void send(const Json& event, LazyJson& out) {
    out.append("data: ");
    out.append_json(event);
    out.append("\n\n");
  }
};

}  // namespace shoal::api
