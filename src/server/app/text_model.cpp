#include "server/app/text_model.h"

#include <spdlog/logger.h>

#include "model/families/families.h"
#include "server/app/parser_choice.h"

namespace shoal {
namespace {

// Publishers split these over three files, and a chat's last token may be in any one of them.
std::vector<TokenId> eos_tokens(const ModelConfig& model, const GenerationConfig& generation,
                                const std::optional<Tokenizer>& tokenizer) {
  std::vector<TokenId> tokens = model.eos_tokens;
  tokens.insert(tokens.end(), generation.eos_tokens.begin(), generation.eos_tokens.end());
  if (tokenizer && tokenizer->eos_token()) tokens.push_back(*tokenizer->eos_token());
  std::erase_if(tokens, [&](TokenId token) { return token < 0 || token >= model.vocab; });
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
  if (std::ssize(tokens) > RequestLimits::kStopTokens) {
    throw invalid(fmt::format("the model lists {} end-of-sequence tokens, and the limit is {}",
                              tokens.size(), RequestLimits::kStopTokens),
                  "shorten eos_token_id in config.json and generation_config.json");
  }
  return tokens;
}

SamplingParams chat_defaults(const GenerationConfig& generation) {
  return {.temperature = static_cast<float>(generation.temperature.value_or(1)),
          .top_k = static_cast<int32_t>(generation.top_k.value_or(0)),
          .top_p = static_cast<float>(generation.top_p.value_or(1)),
          .min_p = static_cast<float>(generation.min_p.value_or(0)),
          .repetition_penalty = static_cast<float>(generation.repetition_penalty.value_or(1))};
}

Tokenizer load_tokenizer(const std::filesystem::path& folder, const ModelConfig& model) {
  try {
    return Tokenizer::load(folder);
  } catch (const Error& error) {
    if (model.token_classes > 0) throw;  // Its n-gram tables need the tokenizer too.
    throw Error(error.kind(), error.what(),
                error.remedy() + "\nor add --skip-tokenizer-init to take and give token ids");
  }
}

void settle_parsers(const ChatTemplate& chat_template, const ModelConfig& model,
                    api::ReplyOptions& replies, spdlog::logger& log) {
  const ParserChoice choice = choose_parsers(chat_template, model.model_type);
  if (replies.auto_tool_format) replies.tool_format = choice.tools;
  if (replies.auto_reasoning_format) replies.reasoning_format = choice.reasoning;
  const auto shown = [](const auto* format, bool is_auto) {
    return fmt::format("{}{}", format != nullptr ? format->name : "none", is_auto ? " (auto)" : "");
  };
  log.info("tool-call parser: {}; reasoning parser: {}",
           shown(replies.tool_format, replies.auto_tool_format),
           shown(replies.reasoning_format, replies.auto_reasoning_format));
  if (choice.omits_tools) {
    log.warn(
        "the chat template has no place for tools, so a request that offers them gets a 400 unless "
        "it forces a call; for agents, give a --chat-template that shows them");
  }
  if (replies.auto_tool_format && choice.calls_are_unknown) {
    log.warn(
        "the chat template offers tools, but shows no known format of calls, so calls may stay in "
        "the content; name a --tool-call-parser, or force calls with tool_choice");
  }
}

}  // namespace

TextModel load_text_model(const Invocation& call, const ServerOptions& server,
                          const ModelConfig& model) {
  const ModelOptions& options = call.options.model;
  const ModelFiles files(options, call.environment);
  TextModel text;
  if (!options.skip_tokenizer) {
    const std::filesystem::path folder = files.tokenizer_folder();
    text.tokenizer = load_tokenizer(folder, model);
    text.chat_template = ChatTemplate::load(folder, options.chat_template);
    if (!text.chat_template && !model.prompt_encoder.empty())
      text.chat_template = ChatTemplate::built_in(model.prompt_encoder);
  }
  const GenerationConfig generation = read_generation_config(files.config_folder());
  text.eos_tokens = eos_tokens(model, generation, text.tokenizer);
  if (server.model_sampling_defaults) text.chat_defaults = chat_defaults(generation);
  text.replies = server.replies;
  if (text.chat_template) settle_parsers(*text.chat_template, model, text.replies, call.log);
  return text;
}

}  // namespace shoal
