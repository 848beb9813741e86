#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/marked_text.h"

namespace shoal {

struct ChatInput {
  nlohmann::ordered_json messages;
  nlohmann::ordered_json tools;      // Null if there are none.
  nlohmann::ordered_json variables;  // The request's chat_template_kwargs, or null.
  bool add_generation_prompt = true;
  // Ends the prompt inside the last message. It overrides add_generation_prompt.
  bool continue_final_message = false;
  bool allow_special_tokens = false;  // In what users and tools wrote, as transformers does.
  // The JSON Schema that the reply must keep to, if any. Only built-in prompts show these two.
  const nlohmann::ordered_json* response_schema = nullptr;
  bool requires_call = false;
};

// Something in a conversation that the model is meant to see.
struct ChatPart {
  enum class Kind { kContent, kCall, kArguments, kResultId, kTool, kDocument };

  Kind kind = Kind::kContent;
  std::optional<size_t> message;  // Unset for the request's own tools and documents.
  size_t index = 0;               // Of the call, the tool or the document.
};

struct ChatPrompt {
  MarkedText text;                // Encode it without adding special tokens.
  std::vector<ChatPart> dropped;  // What no byte of the text came from.
};

// A model's Jinja chat template. Copies share one immutable program, and render is thread-safe.
class ChatTemplate {
 public:
  // Reads `override_file`, or else chat_template.jinja, or else tokenizer_config.json's template.
  // Gives nothing if the model has none, and throws an Error if it does not parse.
  static std::optional<ChatTemplate> read(
      const std::filesystem::path& folder,
      const std::optional<std::filesystem::path>& override_file = {});
  // The same, but it also throws for a template that drops a user's message.
  static std::optional<ChatTemplate> load(
      const std::filesystem::path& folder,
      const std::optional<std::filesystem::path>& override_file = {});

  // Stands in for the template that a family lacks: `deepseek_v32`, `deepseek_v4` or `kimi_k3`.
  static ChatTemplate built_in(std::string_view encoder);

  // What transformers' apply_chat_template gives.
  // Throws a kInvalid Error, with the template's line, for a conversation that it rejects.
  ChatPrompt render(const ChatInput& input) const;

  bool is_built_in() const { return program_ == nullptr; }
  // Many templates print any role that they are given, which their model has never seen.
  bool names_developer_role() const;
  bool names_think_tags() const;

 private:
  struct Program;
  struct Encoder;
  explicit ChatTemplate(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;  // Null if it is built in.
  const Encoder* encoder_ = nullptr;        // Null unless it is.
};

}  // namespace shoal
