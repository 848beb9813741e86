#include "server/dialects/anthropic/message_blocks.h"

namespace shoal::api {
namespace {

// Claude Code starts its system prompt with this line, whose values change between requests.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

class BlockReader {
 public:
  BlockReader(Transcript& transcript, MessageTools& tools, LeftOut& left_out)
      : transcript_(transcript), tools_(tools), left_out_(left_out) {}

  void read_system(const Field& content) {
    for (const Field& block : content.one_or_more(kMaxParts)) {
      const std::string type = type_of(block);
      if (type == "text") {
        transcript_.instruction(content, without_billing_header(text_of(block)));
      } else if (type == "tool_addition") {
        transcript_.instruction(content, tools_.load(block["tool"], transcript_.has_answers()));
      } else if (type == "tool_removal") {
        transcript_.instruction(content, tools_.withdraw(block["tool"]));
      } else {
        throw block["type"].must_be("text in a system message");
      }
    }
  }

  void read_user(const Field& message) {
    for (const Field& block : blocks_of(message)) {
      if (type_of(block) == "tool_result") {
        transcript_.result(block, block["tool_use_id"].text(), result_of(block));
      } else if (const std::optional<std::string> text = readable(block)) {
        transcript_.user_text(message, *text);
      } else {
        throw block.error(fmt::format(
            "is a block of type {:.40}, and only text is served; leave it out", type_of(block)));
      }
    }
  }

  void read_assistant(const Field& message) {
    if (message["tool_calls"].is_set())
      throw message["tool_calls"].error("must be tool_use blocks");
    bool follows_text = false;  // Citations cut one text into several blocks.
    for (const Field& block : blocks_of(message)) {
      const std::string type = type_of(block);
      const bool goes_on = std::exchange(follows_text, type == "text");
      if (type == "text") {
        transcript_.answer(message, text_of(block), goes_on);
      } else if (type == "thinking") {
        const std::string shown = block["thinking"].text("");
        transcript_.reasoning(
            message, shown.empty() ? carried_reasoning(block["signature"]).value_or("") : shown);
      } else if (type == "tool_use") {
        const Field input = block["input"];
        if (input && !input.json().is_object()) throw input.must_be("an object");
        transcript_.call(block, block["id"].text(), block["name"].text(),
                         input ? to_text(input.json()) : "");
      } else if (type == "redacted_thinking" || type.ends_with("_tool_use") ||
                 type.ends_with("_tool_result")) {
        left_out_.add(type);  // Of a conversation that began on Anthropic's servers.
      } else {
        throw block["type"].must_be("text, thinking or tool_use in an assistant's message");
      }
    }
  }

 private:
  static std::vector<Field> blocks_of(const Field& message) {
    if (!message["content"]) throw message["content"].error("is required");
    return message["content"].one_or_more(kMaxParts);
  }

  // A string stands for a block of text.
  static std::string type_of(const Field& block) {
    return block.json().is_string() ? "text" : block["type"].text();
  }
  static std::string text_of(const Field& block) {
    return block.json().is_string() ? block.text() : block["text"].text();
  }

  std::string without_billing_header(std::string text) {
    if (!text.starts_with(kBillingHeader)) return text;
    left_out_.add(kBillingHeader);
    return text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
  }

  // Nothing for media.
  std::optional<std::string> readable(const Field& block) {
    const std::string type = type_of(block);
    if (type == "text") return text_of(block);
    if (type == "tool_reference") return tools_.load(block, transcript_.has_answers());
    if (type != "document" && type != "search_result") return std::nullopt;
    if (block["citations"]["enabled"].flag(false)) left_out_.add("citations");
    const Field source = block["source"];
    std::string text = block["title"].text("");
    append_part(text, "\n", type == "document" ? block["context"].text("") : source.text(""));
    const Field parts = type == "search_result"           ? block["content"]
                        : source["type"].text() == "text" ? source["data"]
                                                          : source["content"];
    if (!parts) return std::nullopt;
    for (const Field& part : parts.one_or_more(kMaxParts)) {
      if (type_of(part) != "text") return std::nullopt;
      append_part(text, "\n", text_of(part));
    }
    return text;
  }

  std::string result_of(const Field& result) {
    std::string text;
    for (const Field& block : result["content"].one_or_more(kMaxParts)) {
      const std::optional<std::string> part = readable(block);
      if (!part) left_out_.add("tool_result." + type_of(block));
      append_part(text, "\n", part.value_or(kMediaPlaceholder));
    }
    return result["is_error"].flag(false) ? "Error: " + text : text;
  }

  Transcript& transcript_;
  MessageTools& tools_;
  LeftOut& left_out_;
};

}  // namespace

void read_message_blocks(const Service& service, const Field& body, MessageTools& tools,
                         LeftOut& left_out, Conversation& chat) {
  const Field list = body["messages"];
  const std::vector<Field> messages = list.items(kMaxMessages);
  const Field* last_user = nullptr;
  for (const Field& message : messages) {
    if (message["role"].text() == "user") last_user = &message;
  }
  Transcript transcript(service, chat);
  BlockReader reader(transcript, tools, left_out);
  reader.read_system(body["system"]);
  for (const Field& message : messages) {
    const std::string role = message["role"].text();
    if (role == "user") {
      reader.read_user(message);
    } else if (role == "assistant") {
      reader.read_assistant(message);
    } else if (role == "system") {
      if (message["output_config"].is_set()) left_out.add("messages.output_config");
      const bool is_cleared = message["clear_at"].text("") == "next_user_message" &&
                              last_user != nullptr && &message < last_user;
      if (!is_cleared) reader.read_system(message["content"]);
    } else {
      throw message["role"].must_be("user, assistant or system");
    }
  }
  if (messages.empty() || chat.input.messages.empty())
    throw list.must_be("a list of one or more messages");
  // The reply goes on from an assistant's last words.
  if (const Json& last = chat.input.messages.back(); last["role"] == "assistant") {
    if (last.contains("tool_calls")) {
      throw messages.back().error(
          "has a tool_use, and no tool_result follows it; add a user message with the result");
    }
    chat.input.continue_final_message = !last["content"].get_ref<const std::string&>().empty();
    if (!chat.input.continue_final_message && !last.contains("reasoning_content") &&
        chat.message_fields.size() > 1) {
      chat.input.messages.erase(chat.input.messages.size() - 1);
    }
  }
}

}  // namespace shoal::api
