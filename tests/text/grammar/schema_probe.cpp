// Runs schemas through the real compiler, masks and final check, with no model.
//
//   schema_probe TOKENIZER_FOLDER
//
// Each line of input is {"schema", "texts", "samples"}. Its answer is {"error"}, or has a verdict
// for each text, and for that many more that are drawn at random from the masks. With a "format",
// the texts are calls of a tool f that has the schema, and a verdict has their "arguments".

#include <ctime>
#include <iostream>
#include <random>

#include "text/grammar/compiler.h"
#include "text/grammar/matcher.h"
#include "text/grammar/output_check.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema/signature.h"

namespace shoal {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kLongestSample = 300;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Probe {
 public:
  explicit Probe(const char* folder)
      : tokenizer_(Tokenizer::load(folder)),
        end_(static_cast<TokenId>(tokenizer_.size())),
        compiler_(tokenizer_, {end_ + 1, {end_}}, memory_),
        mask_(mask_words(end_ + 1)) {
    for (const char* closer : {"\"", "}", "]", ","})
      closers_.push_back(tokenizer_.encode(closer, false)[0]);
    closers_.push_back(end_);
  }

  Json answer(const Json& request) {
    const Json& schema = request["schema"];
    calls_ = {.calls = find_tool_format(request.value("format", ""))};
    calls_.tags = &reply_tags_of(nullptr, calls_.calls);
    calls_.tools =
        std::make_shared<std::vector<ToolSignature>>(1, grammar::signature_of("f", schema));
    const std::vector tools{CallableTool{"f", std::optional(schema), ""}};
    const Pattern pattern = calls_.calls != nullptr ? calls_pattern(*calls_.calls, tools, false)
                                                    : content_pattern(schema, "");
    grammar_ = compiler_.compile(pattern.dump(), [] {}).get();
    Json answer{{"texts", Json::array()}, {"samples", Json::array()}};
    for (const Json& text : request.value("texts", Json::array()))
      answer["texts"].push_back(follow(text));
    for (int seed = 0; seed < request.value("samples", 0); ++seed) {
      if (const std::optional<std::string> text = draw(seed))
        answer["samples"].push_back(verdict(*text));
    }
    return answer;
  }

 private:
  GrammarMatcher matcher() const { return {grammar_, {.stop_tokens = {end_}}, "schema"}; }

  Json verdict(const std::string& text) const {
    const Output output{.finish = Finish{.reason = Finish::Reason::kStopToken}};
    const std::optional<Error> error =
        check_output(*grammar_, {.tools = calls_.tools}, output, text);
    Json result{{"text", text},
                {"violation", error ? Json(error->field() + " " + error->what()) : Json()}};
    ReplyParser parser(calls_);
    parser.push(text);
    parser.finish();
    for (const ToolCall& call : parser.calls()) result["arguments"].push_back(call.arguments);
    return result;
  }

  Json follow(const std::string& text) {
    std::vector<TokenId> tokens = tokenizer_.encode(text, false);
    tokens.push_back(end_);
    GrammarMatcher matcher = this->matcher();
    const double began = cpu_seconds();
    size_t allowed = 0;
    for (std::span<const TokenId> last; allowed < tokens.size(); last = {&tokens[allowed++], 1}) {
      matcher.advance(last, mask_);
      if (!mask_allows(mask_.data(), tokens[allowed])) break;
    }
    const double seconds = cpu_seconds() - began;
    Json result = verdict(text);
    result["writable"] = allowed == tokens.size();
    result["seconds_per_mask"] =
        seconds / static_cast<double>(std::min(allowed + 1, tokens.size()));
    return result;
  }

  // Leans towards what closes a value, or few would end.
  std::optional<std::string> draw(int seed) {
    std::mt19937 random(seed);
    GrammarMatcher matcher = this->matcher();
    std::string text;
    for (std::vector<TokenId> last; text.size() < kLongestSample;) {
      matcher.advance(last, mask_);
      std::vector<TokenId> allowed;
      const auto is_allowed = [&](TokenId token) { return mask_allows(mask_.data(), token); };
      if (random() % 4 == 0)
        std::ranges::copy_if(closers_, std::back_inserter(allowed), is_allowed);
      const bool closes = !allowed.empty();
      for (TokenId token = 0; !closes && token <= end_; ++token) {
        if (is_allowed(token)) allowed.push_back(token);
      }
      last = {allowed[random() % allowed.size()]};
      if (last[0] == end_) return text;
      text += tokenizer_.token_bytes(last[0]);
    }
    return std::nullopt;
  }

  Tokenizer tokenizer_;
  TokenId end_;
  MemoryBudget memory_{4 * kGiB};
  GrammarCompiler compiler_;
  std::vector<MaskWord> mask_;
  std::vector<TokenId> closers_;
  GrammarPtr grammar_;
  ReplyFormat calls_;
};

}  // namespace
}  // namespace shoal

int main(int /*count*/, char** arguments) {  // NOLINT(bugprone-exception-escape)
  using shoal::Json;
  if (arguments[1] == shoal::kCompilerCommand) {
    shoal::run_compiler_process();
    return 0;
  }
  shoal::Probe probe(arguments[1]);
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer = probe.answer(Json::parse(line));
    } catch (const shoal::Error& error) {
      answer = {{"error", error.field() + " " + error.what()}};
    }
    std::cout << answer.dump() << '\n' << std::flush;
  }
}
