#include "server/generation/chat_prompt.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "server/generation/tool_use.h"

namespace shoal::api {
namespace {

using enum ChatPart::Kind;

bool is_instruction(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

bool has_calls(const Json& message) { return message.contains("tool_calls"); }

bool has_text(const Json& message) {
  return message["content"].is_string() &&
         !message["content"].get_ref<const std::string&>().empty();
}

// Clients send a call's arguments as JSON text. Models do write broken JSON, and the conversation
// must still go on, so that stays text or, with `objects_only`, becomes an object's one member.
ChatInput with_parsed_arguments(ChatInput input, bool objects_only) {
  for (Json& message : input.messages) {
    if (!has_calls(message)) continue;
    for (Json& call : message["tool_calls"]) {
      Json& arguments = call["function"]["arguments"];
      if (!arguments.is_string()) continue;
      try {
        arguments = http::parse_body(arguments.get_ref<const std::string&>());
      } catch (const Error&) {
        if (objects_only) arguments = Json::object({{"arguments", arguments}});
      }
    }
  }
  return input;
}

// Most templates expect arguments as an object, and GLM's take nothing else. DeepSeek's join them
// to text, and reject one.
ChatPrompt render(const ChatTemplate& chat_template, const ChatInput& input) {
  if (std::ranges::none_of(input.messages, has_calls)) return chat_template.render(input);
  try {
    return chat_template.render(with_parsed_arguments(input, false));
  } catch (const Error&) {
    try {
      return chat_template.render(input);
    } catch (const Error&) {
      return chat_template.render(with_parsed_arguments(input, true));
    }
  }
}

// A conversation, and its other spellings. Each method says whether it changed anything, and does
// all of its work at once, so a request is rendered only a few times however long it is.
class Respeller {
 public:
  explicit Respeller(ChatInput input) : input_(std::move(input)), sent_at_(input_.messages.size()) {
    std::iota(sent_at_.begin(), sent_at_.end(), 0);
  }

  const ChatInput& input() const { return input_; }

  // For templates that read only a first message with the role `system`.
  bool merge_instructions() {
    const Json& messages = input_.messages;
    const auto count = std::ranges::count_if(messages, is_instruction);
    if (count == 0 || (count == 1 && messages[0]["role"] == "system")) return false;
    lift_tools();
    std::string text;
    std::vector<Turn> turns(1);
    for (Turn& turn : take_turns()) {
      if (!is_instruction(turn.message)) {
        turns.push_back(std::move(turn));
      } else if (has_text(turn.message)) {
        if (text.empty()) turns[0].sent_at = turn.sent_at;
        text += (text.empty() ? "" : "\n\n") + turn.message["content"].get<std::string>();
      }
    }
    turns[0].message = {{"role", "system"}, {"content", std::move(text)}};
    put_turns(std::move(turns));
    return true;
  }

  bool try_to_show(const std::vector<ChatPart>& dropped) {
    const auto any = [&](ChatPart::Kind kind, bool (*test)(const Json&)) {
      return std::ranges::any_of(dropped, [&](const ChatPart& part) {
        return part.kind == kind && part.message && test(input_.messages[*part.message]);
      });
    };
    const auto always = [](const Json&) { return true; };
    return (any(kContent, is_instruction) && merge_instructions()) ||
           (any(kTool, always) && lift_tools()) ||
           ((any(kContent, has_calls) || any(kCall, has_text)) && split_text_from_calls()) ||
           (any(kCall, always) && give_calls_null_content()) ||
           (any(kResultId, always) && sort_results());
  }

  Error refusal(const ChatPart& part, const std::vector<std::string>& fields) const {
    std::string field = part.kind == kDocument ? "documents" : "tools";
    std::string what = field;
    if (part.message) {
      field = fmt::format("messages[{}]", sent_at_[*part.message]);
      const bool is_call = part.kind == kCall || part.kind == kArguments;
      if (is_call) field += fmt::format(".tool_calls[{}]", part.index);
      if (!fields.empty()) field = fields[sent_at_[*part.message]];
      what = part.kind == kCall ? "tool calls"
             : part.kind == kArguments
                 ? "these arguments"
                 : fmt::format("this {} message",
                               input_.messages[*part.message]["role"].get<std::string>());
    }
    return invalid_field(
        field, fmt::format("would not reach the model, as its chat template has no place for {}; {}"
                           "start the server with a --chat-template that has",
                           what, part.kind == kTool ? "force a call with tool_choice, or " : ""));
  }

 private:
  struct Turn {
    Json message;
    size_t sent_at = 0;
  };

  std::vector<Turn> take_turns() {
    std::vector<Turn> turns;
    for (Json& message : input_.messages)
      turns.push_back({std::move(message), sent_at_[turns.size()]});
    input_.messages.clear();
    sent_at_.clear();
    return turns;
  }

  void put_turns(std::vector<Turn> turns) {
    for (Turn& turn : turns) {
      input_.messages.push_back(std::move(turn.message));
      sent_at_.push_back(turn.sent_at);
    }
  }

  // Few templates look for tools in a message.
  bool lift_tools() {
    bool changed = false;
    for (Json& message : input_.messages) {
      if (!message.contains("tools")) continue;
      for (Json& tool : message["tools"]) input_.tools.push_back(std::move(tool));
      message.erase("tools");
      changed = true;
    }
    return changed;
  }

  // For templates that show a message's text or its calls, but not both.
  bool split_text_from_calls() {
    const size_t count = sent_at_.size();
    std::vector<Turn> turns;
    for (Turn& turn : take_turns()) {
      if (has_calls(turn.message) && has_text(turn.message)) {
        Turn text = turn;
        text.message.erase("tool_calls");
        turns.push_back(std::move(text));
        turn.message["content"] = "";
        turn.message.erase("reasoning_content");
      }
      turns.push_back(std::move(turn));
    }
    put_turns(std::move(turns));
    return sent_at_.size() > count;
  }

  // DeepSeek-V3's first template looks for calls only where the content is null.
  bool give_calls_null_content() {
    bool changed = false;
    for (Json& message : input_.messages) {
      if (!has_calls(message) || has_text(message) || message["content"].is_null()) continue;
      message["content"] = nullptr;
      changed = true;
    }
    return changed;
  }

  // A model that sees no ids pairs results with calls by position.
  bool sort_results() {
    std::vector<Turn> turns = take_turns();
    bool changed = false;
    for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
      if (!has_calls(turn->message)) continue;
      std::map<Json, size_t> places;
      for (const Json& call : turn->message["tool_calls"]) {
        places.emplace(call.value("id", Json()), places.size());
      }
      const auto id_of = [](const Turn& result) {
        return result.message.value("tool_call_id", Json());
      };
      const std::span results(turn + 1, std::find_if(turn + 1, turns.end(), [](const Turn& next) {
                                return next.message["role"] != "tool";
                              }));
      const auto place_of = [&](const Turn& result) { return places.at(id_of(result)); };
      if (places.size() < turn->message["tool_calls"].size() ||
          !std::ranges::all_of(
              results, [&](const Turn& result) { return places.contains(id_of(result)); }) ||
          std::ranges::is_sorted(results, {}, place_of)) {
        continue;
      }
      std::ranges::stable_sort(results, {}, place_of);
      changed = true;
    }
    put_turns(std::move(turns));
    return changed;
  }

  ChatInput input_;
  std::vector<size_t> sent_at_;  // Each message's place in the request.
};

MarkedText chat_prompt(const ChatTemplate& chat_template, const Conversation& chat) {
  const bool tools_may_vanish = chat.tools.required;
  ChatInput input = chat.input;
  for (Json& message : input.messages) {
    if (is_instruction(message) && !chat_template.names_developer_role())
      message["role"] = "system";
  }
  Respeller conversation(std::move(input));
  std::optional<Error> refusal;  // A template that rejects a new spelling explains less than this.
  for (bool respelled = true; respelled;) {
    ChatPrompt prompt;
    try {
      prompt = render(chat_template, conversation.input());
    } catch (const Error& error) {
      if (!refusal) refusal = error;
      respelled = conversation.merge_instructions();
      continue;
    }
    const auto lost = std::ranges::find_if(prompt.dropped, [&](const ChatPart& part) {
      return part.kind != kResultId && (part.kind != kTool || !tools_may_vanish);
    });
    const bool is_whole = lost == prompt.dropped.end();
    if (!is_whole) refusal = conversation.refusal(*lost, chat.message_fields);
    respelled = conversation.try_to_show(prompt.dropped);
    if (is_whole && !respelled) return std::move(prompt.text);
  }
  throw Error(refusal.value());
}

// A request's word on thinking, in either spelling, overrules all that the defaults say of it.
void add_default_variables(const Json& defaults, Json& variables) {
  Json thinking;
  for (const char* name : kThinkingVariables) {
    if (variables.contains(name) && !variables[name].is_null()) thinking = variables[name];
  }
  for (const auto& item : defaults.items()) {
    const std::string& name = item.key();
    const bool is_overruled =
        std::ranges::count(kThinkingVariables, name) > 0
            ? !thinking.is_null()
            : name == "reasoning_effort" && thinking == (item.value() == "none");
    if (!is_overruled && variables[name].is_null()) variables[name] = item.value();
  }
}

// The prompt knows best, as templates differ in whether they write the opening tag. A format that
// was only guessed needs that tag, lest the reply of a model that does not reason be taken for it.
ReasoningStart reasoning_start(const ReasoningFormat& format, bool is_guess, const ChatInput& input,
                               std::string_view prompt) {
  if (const std::optional<ReasoningStart> start = reasoning_start_after(prompt)) return *start;
  if (input.continue_final_message) {
    const Json& last = input.messages.back();
    const std::string reasoning = last.value("reasoning_content", "");
    if (!has_text(last) && !reasoning.empty() && prompt.ends_with(reasoning))
      return ReasoningStart::kInside;
    ReasoningSplitter written(ReasoningStart::kTagged, format.also_end, *format.tags);
    written.push(last["content"].get_ref<const std::string&>());
    return written.has_reasoning() && !written.is_over() ? ReasoningStart::kInside
                                                         : ReasoningStart::kNever;
  }
  if (is_guess) return ReasoningStart::kTagged;
  for (const char* name : kThinkingVariables) {
    const Json thinking = input.variables.value(name, Json());
    if (!format.switchable || !thinking.is_boolean()) continue;
    return thinking == true ? ReasoningStart::kInside : ReasoningStart::kTagged;
  }
  return format.start;
}

std::set<TokenId> marker_tokens(const Tokenizer& tokenizer, const ReplyFormat& reply) {
  std::string markup = reply.calls != nullptr ? reply.calls->markup() : "";
  if (reply.reasoning != ReasoningStart::kNever || reply.tags->wrap_content())
    markup += reply.tags->markup();
  const std::vector<TokenId> tokens = tokenizer.special_tokens_in(markup);
  return {tokens.begin(), tokens.end()};
}

}  // namespace

std::string tail_of(const Tokenizer& tokenizer, std::span<const TokenId> prompt) {
  constexpr size_t kTailTokens = 8;
  return tokenizer.decode(prompt.last(std::min(prompt.size(), kTailTokens)), false);
}

RenderedChat render_chat(const Service& service, Conversation& chat, const std::string& field,
                         const std::optional<Constraint>& constraint) {
  const Tokenizer& tokenizer = service.tokenizer_for(field);
  if (!service.chat_template && chat.tokens.empty()) {
    throw invalid_field(field,
                        "needs a chat template, and this model has none; use /v1/completions, or "
                        "start the server with --chat-template");
  }
  const ReplyOptions& options = service.options.replies;
  ChatInput& input = chat.input;
  input.allow_special_tokens = options.special_tokens_in_messages;
  if (constraint && constraint->pattern.contains("is_content") &&
      constraint->pattern.contains("json_schema"))
    input.response_schema = &constraint->pattern.at("json_schema");
  input.requires_call = chat.tools.required;
  add_default_variables(options.template_defaults, input.variables);
  if (service.chat_template && service.chat_template->is_built_in())
    add_default_variables(options.encoder_defaults, input.variables);
  const ReasoningFormat* reasoning = options.reasoning_format;
  if (reasoning != nullptr && reasoning->stays_in_content) chat.separate_reasoning = false;
  RenderedChat rendered;
  ReplySyntax& syntax = rendered.syntax;
  syntax.separate_reasoning = chat.separate_reasoning;
  syntax.stream_reasoning = chat.stream_reasoning;
  if (options.tool_format != nullptr &&
      options.tool_format->syntax == ToolFormat::Syntax::kNumbered) {
    syntax.earlier_calls = renumber_calls(*options.tool_format, input.messages);
  }
  rendered.prompt = chat.tokens.empty() ? chat_prompt(*service.chat_template, chat)
                                        : MarkedText(tail_of(tokenizer, chat.tokens));
  syntax.format.tags = &reply_tags_of(reasoning, options.tool_format);
  syntax.format.calls = chat.tools.format;
  syntax.format.tools = signatures_of(chat.tools.tools);
  if (reasoning != nullptr) {
    const std::string_view prompt = rendered.prompt.str();
    syntax.format.reasoning =
        reasoning_start(*reasoning, options.auto_reasoning_format, input, prompt);
    if (syntax.format.calls != nullptr) syntax.format.also_ends_reasoning = reasoning->also_end;
    if (reasoning->stays_in_content && reasoning_start_after(prompt) == ReasoningStart::kInside) {
      syntax.format.lead = kThinkOpen;
    }
  }
  rendered.markers = marker_tokens(tokenizer, syntax.format);
  input = {};
  return rendered;
}

}  // namespace shoal::api
