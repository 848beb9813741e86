#include "server/dialects/openai_responses/responses.h"

#include "net/http/url.h"
#include "server/dialects/common/constraint_fields.h"
#include "server/dialects/common/request_fields.h"
#include "server/dialects/common/template_variables.h"
#include "server/dialects/common/unread_fields.h"
#include "server/dialects/openai_responses/input_items.h"
#include "server/dialects/openai_responses/response_writer.h"

namespace shoal::api {
namespace {

constexpr int64_t kResponseBodyCopies = 8;

std::shared_ptr<const ResponseStore::Stored> find_response(const Service& service,
                                                           const std::string& id,
                                                           const std::string& field) {
  if (auto stored = service.responses->find(id)) return stored;
  throw Error(ErrorKind::kNotFound, fmt::format("the response {:.100} is not stored here", id),
              service.options.role == DisaggregationRole::kSends
                  ? "a prefill server stores none, so send the request through `shoal router`"
                  : "send the whole conversation as input; a server keeps responses until it "
                    "stops, or until they outgrow an eighth of --request-memory-gib",
              field);
}

// {"items": [...]}: every input and output of the conversation.
std::string context_of(const ResponseStore::Turns& turns) {
  std::string text = R"({"items":[)";
  for (const auto& turn : turns) {
    if (!turn->items.empty()) text.append(text.ends_with('[') ? "" : ",").append(turn->items);
  }
  return text + "]}";
}

// The turns of a context that another server has stored, as one.
ResponseStore::Turns turns_of(const Service& service, const Json& context) {
  const std::string list = to_text(context["items"]);
  auto turn = std::make_shared<ResponseStore::Turn>(list.substr(1, list.size() - 2),
                                                    MemoryClaim(service.memory));
  turn->memory.resize(std::ssize(turn->items), "the stored conversation");
  return {std::move(turn)};
}

// What a request says to the model, the conversation that it continues included. If `stored` is
// empty, it gets that conversation from this server's store.
struct ResponsePrompt {
  ResponsePrompt(const Service& service, const Field& body, std::string& stored)
      : memory(service.memory), tools(body["tools"], left_out) {
    Conversation chat;
    ItemReader reader(service, chat, tools, left_out);
    reader.read_instructions(body["instructions"]);
    const Field previous = body["previous_response_id"];
    if (service.options.role == DisaggregationRole::kSends && body[kContextField]) {
      reader.read(body[kContextField]["items"]);
    } else if (previous.is_set()) {
      if (stored.empty()) {
        earlier = find_response(service, previous.text(), previous.name())->turns;
        stored = context_of(earlier);
      }
      memory.resize(kResponseBodyCopies * http::parsed_bytes(stored), "the stored conversation");
      const Json context = parse_body(stored, "the stored conversation");
      const Field items = Field(context, previous.name())["items"];
      if (!items.is_list()) throw items.must_be("a list");
      reader.read(items);
      if (earlier.empty()) earlier = turns_of(service, context);
    }
    reader.read(body["input"]);
    if (chat.input.messages.empty())
      throw body["input"].error("is required, and must not be empty");
    chat.tools = tools.use(service, body);
    chat.input.tools = chat.tools.declarations;
    chat.input.variables = read_template_variables(body);
    content = {std::move(chat), "input"};
  }

  MemoryClaim memory;
  LeftOut left_out;
  ResponseTools tools;
  ResponseStore::Turns earlier;
  Named<Prompt::Content> content;
};

void check_unused_settings(const Field& body, LeftOut& left_out) {
  for (const Field& included : body["include"].items(kMaxParts)) {
    if (included.text() != "message.output_text.logprobs") continue;
    throw included.error("asks for log-probabilities; use /v1/chat/completions");
  }
  const auto note_unless = [&](const Field& field, const char* usual) {
    if (field.text(usual) != usual) left_out.add(field.name());
  };
  note_unless(body["text"]["verbosity"], "medium");
  note_unless(body["truncation"], "disabled");
  note_unless(body["reasoning"]["mode"], "standard");
  note_unless(body["reasoning"]["context"], "auto");
  if (body["context_management"].is_set()) left_out.add("context_management");
  // The response repeats these.
  body["metadata"].keys();
  for (const char* key : {"user", "prompt_cache_key", "safety_identifier"})
    read_label(body[key], "");
}

ParsedRequest parse_responses(const Service& service, const Field& body, Origin& origin) {
  ParsedRequest parsed = begin_request(service, body, Endpoint::kResponses);
  if (origin.response_id.empty()) origin.response_id = service.responses->new_id();
  if (!ResponseStore::is_id(origin.response_id))
    throw invalid("the journal's response_id is malformed", "leave the journal to `shoal router`");
  ResponsePrompt read(service, body, origin.context);
  check_unused_settings(body, read.left_out);
  Prompt& prompt = parsed.generation.prompts.emplace_back();
  prompt.content = std::move(read.content);
  prompt.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
  prompt.output =
      read_agent_output(service, body, "max_output_tokens", "stop", {body["text"]["format"]});
  auto writer = std::make_shared<ResponseWriter>(service, body, origin, prompt.output->sampling,
                                                 read.tools.names(), std::move(read.earlier));
  prompt.id = read_label(body["rid"], writer->id());
  parsed.writer = std::move(writer);
  parsed.memory = std::move(read.memory);
  parsed.generation.left_out = read.left_out.header();
  end_request(service, body, parsed.generation);
  return parsed;
}

}  // namespace

const Dialect kOpenAiResponses{parse_responses, kResponseBodyCopies};

http::Piece count_input_tokens(const Service& service, const Field& body, MemoryClaim& memory) {
  refuse_unread_fields(body, Endpoint::kResponses);
  std::string stored;
  ResponsePrompt read(service, body, stored);
  std::optional<Constraint> constraint = read_constraint(body);
  add_response_format(body["text"]["format"], constraint);
  const int64_t tokens =
      count_prompt_tokens(service, std::move(read.content), constraint,
                          read_cache_salt(body["cache_salt"], body["extra_key"]), memory);
  http::Piece piece = json_piece({{"object", "response.input_tokens"}, {"input_tokens", tokens}});
  piece.left_out = read.left_out.header();
  return piece;
}

http::Piece stored_response(const Service& service, const http::Request& request,
                            std::string_view path) {
  if (path == "compact")
    throw invalid("compaction is not supported", "have the client summarise the conversation");
  if (http::query_value(request.target, "stream") == "true") {
    throw invalid_field("stream", "is not supported for a stored response; leave it out");
  }
  const std::string& method = request.method;
  const std::string id(path.substr(0, path.find('/')));
  const std::string_view rest = path.substr(id.size());
  const auto stored = find_response(service, id, "");
  if (method == "GET" && rest.empty()) return {200, "application/json", stored->reply};
  if (method == "GET" && rest == kContextSuffix)
    return {200, "application/json", context_of(stored->turns)};
  if (method == "DELETE" && rest.empty()) {
    return json_piece(
        {{"id", id}, {"object", "response"}, {"deleted", service.responses->erase(id)}});
  }
  throw invalid(
      fmt::format("a stored response does not take {} {:.100}", method, rest),
      fmt::format("GET or DELETE it, or GET its {} for all of its items", kContextSuffix));
}

}  // namespace shoal::api
