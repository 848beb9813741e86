#include "grammar/grammar.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "grammar/patterns.h"

// The library is built to call these in place of writing to stderr. It warns of the schema
// keywords that it does not enforce, which docs/grammars.md lists.
namespace xgrammar {

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& text) {
  throw std::runtime_error(text);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*text*/) {}
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)

}  // namespace xgrammar

namespace shoal {
namespace {

// Enough to indent deep JSON. With no bound, a weak model writes white space until it is cut off.
constexpr int kLongestBlankRun = 32;
constexpr size_t kLongestReason = 300;

void limit_white_space(Pattern& pattern, bool compact) {
  if (!pattern.is_structured()) return;
  if (!pattern.contains("json_schema")) {
    for (Pattern& part : pattern) limit_white_space(part, compact);
  } else if (compact && !pattern.contains("style")) {
    pattern = ebnf_pattern(
        xgrammar::Grammar::FromJSONSchema(pattern["json_schema"].dump(), false).ToString());
  } else if (pattern["max_whitespace_cnt"].is_null()) {
    pattern["max_whitespace_cnt"] = kLongestBlankRun;
  }
}

// Without the library's own conditions and its name for our notation.
std::string reason_in(std::string_view message) {
  for (const std::string_view lead : {") is false: ", "structural tag error: "}) {
    if (const size_t at = message.find(lead); at != std::string_view::npos) {
      message.remove_prefix(at + lead.size());
    }
  }
  return std::string(message.substr(0, std::min(message.find('\n'), kLongestReason)));
}

}  // namespace

void GrammarBackEnd::read_vocabulary() {
  std::vector<std::string> texts;
  for (TokenId token = 0; token < std::min(options_.vocab, tokenizer_.size()); ++token) {
    texts.emplace_back(tokenizer_.token_bytes(token));
    if (tokenizer_.is_special(token)) special_tokens_.push_back(token);
  }
  const xgrammar::TokenizerInfo vocabulary(texts, xgrammar::VocabType::RAW,
                                           static_cast<int>(options_.vocab), options_.end_tokens);
  compiler_.emplace(vocabulary, /*max_threads=*/1, /*cache_enabled=*/true, options_.cache_bytes);
}

GrammarPtr GrammarBackEnd::compile(const std::string& source) {
  std::call_once(vocabulary_read_, &GrammarBackEnd::read_vocabulary, this);
  std::shared_ptr<Grammar> grammar;
  try {
    Pattern tag{{"type", "structural_tag"}, {"format", Pattern::parse(source)}};
    limit_white_space(tag, options_.compact_json);
    grammar = std::make_shared<Grammar>(compiler_->CompileStructuralTag(tag.dump()));
  } catch (const std::exception& error) {
    throw invalid("cannot be compiled: " + reason_in(error.what()));
  }
  grammar->named_special_tokens = tokenizer_.special_tokens_in(source);
  std::ranges::set_difference(special_tokens_, grammar->named_special_tokens,
                              std::back_inserter(grammar->forbidden_tokens));
  return grammar;
}

}  // namespace shoal
