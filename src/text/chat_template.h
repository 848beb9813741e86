#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace shoal {

struct ChatInput {
  nlohmann::ordered_json messages;
  nlohmann::ordered_json tools;      // Null if there are none.
  nlohmann::ordered_json variables;  // The request's chat_template_kwargs, or null.
  bool add_generation_prompt = true;
  // Ends the prompt inside the last message. It overrides add_generation_prompt.
  bool continue_final_message = false;
};

// A model's Jinja chat template. Copies share one immutable program, and render is thread-safe.
class ChatTemplate {
 public:
  // Reads `override_file`, or else chat_template.jinja, or else tokenizer_config.json's template.
  // Gives nothing if the model has none, and throws an Error if it does not parse.
  static std::optional<ChatTemplate> load(
      const std::filesystem::path& folder,
      const std::optional<std::filesystem::path>& override_file = {});

  // Stands in for the template that DeepSeek-V3.2 lacks.
  static ChatTemplate deepseek_v32() { return ChatTemplate(nullptr); }

  // What transformers' apply_chat_template gives. Encode it without adding special tokens.
  // Throws a kInvalid Error, with the template's line, for a conversation that it rejects.
  std::string render(const ChatInput& input) const;

 private:
  struct Program;
  explicit ChatTemplate(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;  // Null for DeepSeek-V3.2.
};

}  // namespace shoal
