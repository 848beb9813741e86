#include "grammar/grammar.h"

#include <algorithm>
#include <charconv>
#include <iterator>

#include "base/error.h"
#include "grammar/patterns.h"

// The library is built to call these in place of writing to stderr. It warns of the schema
// keywords that it does not enforce, which docs/agents.md lists.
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
constexpr int64_t kLongestUnrolledRepetition = 128;  // The library's.
constexpr size_t kLongestReason = 300;
constexpr int64_t kSourceBytesPerCache = 16 * kMiB;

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

bool has_long_repetition(std::string_view regex) {
  for (size_t at = 0; (at = regex.find_first_of("{,", at)) != std::string_view::npos;) {
    int64_t count = 0;
    std::from_chars(regex.begin() + ++at, regex.end(), count);
    if (count > kLongestUnrolledRepetition) return true;
  }
  return false;
}

// The library turns a regex into rules, and those of (\w+ ?)+ are so ambiguous that a mask takes
// seconds. An automaton is faster, except on long repetitions.
void use_automata(Pattern& pattern) {
  if (!pattern.is_structured() || pattern.contains("json_schema")) return;
  if (pattern.contains("pattern") && pattern["pattern"].is_string() &&
      pattern.value("type", Pattern()) == "regex") {
    const std::string regex = pattern["pattern"];
    if (has_long_repetition(regex)) return;
    xgrammar::Grammar::FromRegex(regex);  // Refuses what an automaton would ignore.
    pattern = ebnf_pattern(fmt::format("root ::= Regex({})", pattern["pattern"].dump()));
  } else {
    for (Pattern& part : pattern) use_automata(part);
  }
}

// Without the library's own conditions and its name for our notation.
std::string reason_in(std::string_view message) {
  for (const std::string_view lead : {") is false: ", "structural tag error: "}) {
    const size_t at = message.find(lead);
    if (at != std::string_view::npos && !message.ends_with(lead)) {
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
  vocabulary_.emplace(texts, xgrammar::VocabType::RAW, static_cast<int>(options_.vocab),
                      options_.end_tokens);
}

// The library's cache lets grammars share the work on their common rules. Its limit does not count
// the sources that it keeps, those that failed among them, so it is replaced now and then.
xgrammar::GrammarCompiler GrammarBackEnd::compiler_for(const std::string& source) {
  const std::scoped_lock lock(mutex_);
  source_bytes_ += kKiB + std::ssize(source);
  if (!compiler_ || source_bytes_ > kSourceBytesPerCache) {
    compiler_.emplace(*vocabulary_, /*max_threads=*/1, /*cache_enabled=*/true,
                      options_.cache_bytes);
    source_bytes_ = 0;
  }
  return *compiler_;
}

// That cache fails on a schema's pattern that has a long repetition, such as [a-z]{5,300}.
xgrammar::CompiledGrammar GrammarBackEnd::compile_tag(const std::string& tag) {
  try {
    return compiler_for(tag).CompileStructuralTag(tag);
  } catch (const std::exception&) {
    return xgrammar::GrammarCompiler(*vocabulary_, /*max_threads=*/1, /*cache_enabled=*/false)
        .CompileStructuralTag(tag);
  }
}

GrammarPtr GrammarBackEnd::compile(const std::string& source) {
  std::call_once(vocabulary_read_, &GrammarBackEnd::read_vocabulary, this);
  std::shared_ptr<Grammar> grammar;
  try {
    Pattern tag{{"type", "structural_tag"}, {"format", Pattern::parse(source)}};
    limit_white_space(tag, options_.compact_json);
    use_automata(tag);
    grammar = std::make_shared<Grammar>(compile_tag(tag.dump()));
  } catch (const std::exception& error) {
    throw invalid("cannot be compiled: " + reason_in(error.what()));
  }
  grammar->named_special_tokens = tokenizer_.special_tokens_in(source);
  std::ranges::set_difference(special_tokens_, grammar->named_special_tokens,
                              std::back_inserter(grammar->forbidden_tokens));
  return grammar;
}

}  // namespace shoal
