#include "server/dialects/anthropic/messages.h"

#include "server/dialects/anthropic/message_blocks.h"
#include "server/dialects/anthropic/message_writer.h"
#include "server/dialects/common/constraint_fields.h"
#include "server/dialects/common/request_fields.h"
#include "server/dialects/common/template_variables.h"
#include "server/dialects/common/unread_fields.h"

namespace shoal::api {
namespace {

void note_unused_settings(const Field& body, LeftOut& left_out) {
  for (const Field& field : {body["thinking"]["budget_tokens"],
                             body["output_config"]["task_budget"], body["mcp_servers"]}) {
    if (field.is_set()) left_out.add(field.name());
  }
  for (const Field& edit : body["context_management"]["edits"].items(kMaxParts)) {
    const Field keep = edit["keep"];
    const bool keeps_all = keep && (keep.json() == "all" || keep.json() == Json{{"type", "all"}});
    if (!keeps_all) left_out.add(edit["type"].text());
  }
}

Named<Prompt::Content> read_message_prompt(const Service& service, const Field& body,
                                           MessageTools& tools, LeftOut& left_out) {
  Conversation chat;
  read_message_blocks(service, body, tools, left_out, chat);
  chat.tools = tools.use(service, body["tool_choice"]);
  chat.input.tools = chat.tools.declarations;
  chat.input.variables = read_template_variables(body);
  return {std::move(chat), "messages"};
}

ParsedRequest parse_messages(const Service& service, const Field& body, Origin& origin) {
  ParsedRequest parsed = begin_request(service, body, Endpoint::kMessages);
  LeftOut left_out;
  note_unused_settings(body, left_out);
  MessageTools tools(body["tools"], left_out);
  Prompt& prompt = parsed.generation.prompts.emplace_back();
  prompt.content = read_message_prompt(service, body, tools, left_out);
  prompt.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
  prompt.output = read_agent_output(service, body, "max_tokens", "stop_sequences",
                                    {body["output_config"]["format"], body["output_format"]});
  auto writer = std::make_shared<MessageWriter>(body, origin, tools.eager());
  prompt.id = writer->id();
  parsed.writer = std::move(writer);
  parsed.generation.left_out = left_out.header();
  end_request(service, body, parsed.generation);
  return parsed;
}

}  // namespace

const Dialect kAnthropicMessages{parse_messages, 8};

http::Piece count_message_tokens(const Service& service, const Field& body, MemoryClaim& memory) {
  refuse_unread_fields(body, Endpoint::kMessages);
  LeftOut left_out;
  MessageTools tools(body["tools"], left_out);
  std::optional<Constraint> constraint = read_constraint(body);
  for (const Field& format : {body["output_config"]["format"], body["output_format"]})
    add_response_format(format, constraint);
  const int64_t tokens =
      count_prompt_tokens(service, read_message_prompt(service, body, tools, left_out), constraint,
                          read_cache_salt(body["cache_salt"], body["extra_key"]), memory);
  http::Piece piece = json_piece({{"input_tokens", tokens}});
  piece.left_out = left_out.header();
  return piece;
}

}  // namespace shoal::api
