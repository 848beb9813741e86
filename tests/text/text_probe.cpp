// Lets the Python tests compare the text module with its oracles. Reads one JSON request a line
// and writes one reply a line: {"result": ...} or {"error": ...}.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "text/output/output_text.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_config.h"
#include "text/tokenizer/tokenizer_model.h"

namespace shoal {
namespace {

using Json = nlohmann::ordered_json;
using Strings = std::vector<std::string>;

std::optional<ChatPrompt> render(const Json& request) {
  std::optional<std::filesystem::path> file;
  if (request.contains("file")) file = request["file"].get<std::string>();
  const auto chat = request.contains("encoder")
                        ? ChatTemplate::built_in(request["encoder"].get<std::string>())
                        : ChatTemplate::read(request.at("folder").get<std::string>(), file);
  if (!chat) return std::nullopt;
  return chat->render({.messages = request.at("messages"),
                       .tools = request.value("tools", Json()),
                       .variables = request.value("variables", Json()),
                       .add_generation_prompt = request.value("add_generation_prompt", true),
                       .continue_final_message = request.value("continue_final_message", false),
                       .allow_special_tokens = request.value("allow_special_tokens", false),
                       .response_schema = request.contains("schema") ? &request["schema"] : nullptr,
                       .requires_call = request.value("requires_call", false)});
}

Json stream(const Tokenizer& tokenizer, const Json& request) {
  OutputText text(tokenizer, {.skip_special_tokens = request.value("skip_special_tokens", true),
                              .stop = request.value("stop", Strings()),
                              .stop_regex = request.value("stop_regex", Strings()),
                              .no_stop_trim = request.value("no_stop_trim", false)});
  const size_t min_tokens = request.value("min_tokens", size_t{0});
  Strings pieces;
  for (const Json& id : request.at("ids"))
    pieces.push_back(text.push(id, pieces.size() >= min_tokens));
  pieces.push_back(text.finish());
  return {{"pieces", pieces},
          {"matched", text.matched_stop() ? Json(*text.matched_stop()) : Json()}};
}

MarkedText marked_text(const Json& runs) {
  MarkedText text;
  for (const Json& run : runs) {
    text.append(MarkedText(run.at("text").get<std::string>(),
                           {0, run.value("literal", false), run.value("apart", false)}));
  }
  return text;
}

// Every place that a search from any byte finds.
std::set<size_t> word_ends(const std::filesystem::path& folder, const std::string& text) {
  static std::map<std::filesystem::path, WordEnds> finders;
  if (!finders.contains(folder)) {
    const TokenizerModel model =
        read_tokenizer_json(folder / "tokenizer.json", read_tokenizer_config(folder));
    finders[folder] = WordEnds(model.splits, model.add_prefix_space, model.last_split);
  }
  std::set<size_t> ends;
  for (size_t from = 1; from < text.size(); ++from) ends.insert(finders[folder].find(text, from));
  ends.erase(std::string::npos);
  return ends;
}

struct Loaded {
  explicit Loaded(const std::string& folder) : tokenizer(Tokenizer::load(folder)) {}

  Tokenizer tokenizer;
  MemoryBudget memory{kGiB};
  TokenCache cache{memory, 4 * kMiB};
};

Json answer(const Json& request, std::map<std::string, Loaded>& tokenizers) {
  const std::string action = request.at("action");
  if (action == "render") {
    const std::optional<ChatPrompt> prompt = render(request);
    return prompt ? Json(prompt->text.str()) : Json();
  }

  const std::string folder = request.at("folder");
  if (action == "word ends") return word_ends(folder, request.at("text"));
  Loaded& loaded = tokenizers.try_emplace(folder, folder).first->second;
  const Tokenizer& tokenizer = loaded.tokenizer;
  if (action == "encode runs") return tokenizer.encode(marked_text(request.at("runs")), false);
  if (action == "encode cached") {
    const Json ids = tokenizer.encode(marked_text(request.at("runs")), false, {},
                                      TokenCache::Path(loaded.cache, ""));
    return {{"ids", ids}, {"reused", loaded.cache.reused_tokens()}};
  }
  if (action == "encode chat") return tokenizer.encode(render(request).value().text, false);
  if (action == "stream") return stream(tokenizer, request);
  if (action == "encode") {
    return tokenizer.encode(request.at("text").get<std::string>(),
                            request.value("add_special_tokens", false));
  }
  if (action == "decode") {
    return tokenizer.decode(request.at("ids").get<std::vector<TokenId>>(),
                            request.value("skip_special_tokens", false));
  }
  SHOAL_CHECK(action == "describe", "{}", action);
  return {{"size", tokenizer.size()}, {"eos", tokenizer.eos_token().value_or(-1)}};
}

}  // namespace
}  // namespace shoal

int main() try {
  std::ios::sync_with_stdio(false);
  std::map<std::string, shoal::Loaded> tokenizers;
  for (std::string line; std::getline(std::cin, line);) {
    shoal::Json reply;
    try {
      reply["result"] = shoal::answer(shoal::Json::parse(line), tokenizers);
    } catch (const shoal::Error& error) {
      reply["error"] = error.one_line();
    }
    std::cout << reply << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
