#pragma once

#include "net/http/stencil.h"
#include "server/dialects/common/data_stream_writer.h"

namespace shoal::api {

// The envelope, usage and finish reasons that both OpenAI routes share.
class OpenAiWriter : public DataStreamWriter {
 public:
  struct Names {
    const char* whole;
    const char* chunk;
    const char* id_prefix;
    const char* token_ids = "token_ids";  // The key of a choice's output, if that is asked for.
  };

  OpenAiWriter(const Service& service, const Field& body, const Origin& origin, const Names& names);

  const std::string& id() const { return id_; }
  void whole(std::span<const Choice> choices, LazyJson& out) final;
  void advance(Choice& choice, const Sent& sent, LazyJson& out) final;
  void finish(std::span<const Choice> choices, LazyJson& out) final;

 protected:
  // What one of a stream's usual chunks carries.
  struct Delta {
    std::string_view text;
    Json scores;
    size_t call = 0;
  };

  // A kind of such chunks. `keys` gives the choice's own, from a Delta's values.
  struct DeltaForm {
    Json (*keys)(const Json& text, const Json& scores, const Json& call);
    http::Stencil stencil;
  };

  // A choice's own keys, for the whole reply.
  virtual Json whole_choice(const Choice& choice, LazyJson& out) = 0;
  // Sends the chunks that its news makes, by the next two.
  virtual void send_news(Choice& choice, const Sent& sent, LazyJson& out) = 0;
  void send_chunk(const Choice& choice, Json own_keys, bool with_finish, LazyJson& out);
  void send_delta(const Choice& choice, DeltaForm& form, const Delta& delta, LazyJson& out);

  std::string token_text(TokenId token) const;
  const Service& service() const { return service_; }

 private:
  static Json framed(Json index, Json own_keys);
  static void add_finish(Json& entry, const Choice& choice);
  void add_token_ids(Json& keys, const Choice& choice, bool with_prompt);
  std::span<const TokenId> take_unsent_ids(const Choice& choice);
  Json extension(const Choice& choice) const;  // `sglext`, which has room for one.
  Json running_usage(const Choice& choice) const;
  Json envelope(const char* object, Json choices, Json usage) const;
  Json usage_json(std::span<const Choice> choices) const;

  const Service& service_;
  Names names_;
  std::string id_;
  std::string model_;
  int64_t created_;
  bool final_usage_;
  bool running_usage_;
  bool output_ids_;
  bool prompt_ids_;
  bool is_first_event_ = false;         // Of the choice.
  bool is_first_chunk_ = false;         // Of its news. Only that one carries ids.
  std::map<int64_t, size_t> sent_ids_;  // By choice. Tokens whose text is held back make no event.
};

}  // namespace shoal::api
