#include "text/grammar/output_check.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <charconv>

#include "base/thread_time.h"
#include "text/grammar/grammar.h"
#include "text/grammar/internals/internals.h"
#include "text/grammar/schema/validator.h"

namespace shoal {
namespace {

using Part = OutputSchema::Part;

constexpr double kReplaySeconds = 1;
constexpr double kReplaySecondsPerToken = 2e-4;

ReplyParser parse(const ReplyFormat& format, std::string_view text) {
  ReplyParser parser(format);
  parser.push(text);
  parser.finish();
  return parser;
}

class Check {
 public:
  Check(const Grammar& grammar, const Output& output, std::string_view text)
      : grammar_(grammar),
        schemas_(grammar.schemas.all),
        output_(output),
        text_(text),
        is_cut_(output.finish->reason == Finish::Reason::kStopText) {}

  std::optional<Error> run(const OutputParsing& parsing) const {
    ReplyFormat format{parsing.reasoning, parsing.also_ends_reasoning, grammar_.schemas.calls};
    format.tags = parsing.tags;
    if (parsing.tools) format.tools = parsing.tools;
    const ReplyParser reply = parse(format, text_);
    if (parsing.needs_a_call && reply.calls().empty()) return error("", "got no call");
    format.reasoning = ReasoningStart::kNever;
    std::optional<Error> error = check_calls(
        parsing.finds_calls_in_reasoning ? parse(format, text_).calls() : reply.calls());
    const auto content = std::ranges::find(schemas_, Part::kContent, &OutputSchema::part);
    if (!error && content != schemas_.end() &&
        (reply.calls().empty() || !reply.content().empty())) {
      error = check(*content, reply.content());
    }
    if (!error && std::ranges::any_of(schemas_, &OutputSchema::is_captured))
      error = check_captures();
    return error;
  }

 private:
  Error error(const std::string& path, const std::string& problem) const {
    return {ErrorKind::kInvalid, problem,
            is_cut_ ? fmt::format("the stop {:?} ended the output, so leave that out",
                                  output_.finish->text)
                    : "a grammar cannot enforce this, so state it in the prompt, or try again",
            path};
  }

  std::optional<Error> check(const OutputSchema& source, std::string_view value) const {
    const std::optional<grammar::Violation> violation =
        find_violation(value, source.schema->root());
    if (!violation) return std::nullopt;
    return error(source.path + violation->keyword,
                 fmt::format("is broken by the {}, where {} {}",
                             source.tool.empty() ? "output" : "model's call of " + source.tool,
                             violation->where, violation->problem));
  }

  // Tools may share a name, and then one schema is enough.
  std::optional<Error> check_calls(const std::vector<ToolCall>& calls) const {
    for (const ToolCall& call : calls) {
      std::optional<Error> error;
      for (const OutputSchema& source : schemas_) {
        if (source.part != Part::kCall || source.tool != call.name) continue;
        error = check(source, call.arguments);
        if (!error) break;
      }
      if (error) return error;
    }
    return std::nullopt;
  }

  // Only the grammar knows where a structural tag's values are, so the tokens go through it again.
  std::optional<Error> check_captures() const {
    const double until = thread_seconds() + kReplaySeconds +
                         kReplaySecondsPerToken * static_cast<double>(output_.tokens.size());
    const ParserWatch watch([&] {
      if (thread_seconds() < until) return;
      throw invalid("is too slow to check the output against", "make it less ambiguous");
    });
    xgrammar::GrammarMatcher matcher(grammar_.compiled);
    for (const TokenId token :
         std::span(output_.tokens).first(output_.tokens.size() - (is_cut_ ? 0 : 1))) {
      matcher.AcceptToken(token);
    }
    if (!matcher.IsCompleted()) return error("", "is left unfinished by the output");
    for (const auto& [name, value] : matcher.GetCaptures()) {
      size_t index = schemas_.size();  // A client's own EBNF can capture too.
      std::from_chars(name.data(), name.data() + name.size(), index);
      if (index >= schemas_.size() || !schemas_[index].is_captured()) continue;
      const OutputSchema& source = schemas_[index];
      if (is_cut_ && text_.find(value) == std::string_view::npos) {
        return error(source.path, "is left unfinished by the output");
      }
      if (auto error = check(source, source.part == Part::kCaptured ? value : from_dsml(value))) {
        return error;
      }
    }
    return std::nullopt;
  }

  static std::string from_dsml(const std::string& parameters) {
    const ToolFormat& dsml = *find_tool_format("deepseekv32");
    const std::string call = fmt::format("{}{}f{}{}{}", dsml.call_begin, dsml.before_name,
                                         dsml.after_name, parameters, dsml.call_end);
    return parse({.calls = &dsml}, call).calls().front().arguments;
  }

  const Grammar& grammar_;
  const std::vector<OutputSchema>& schemas_;
  const Output& output_;
  std::string_view text_;
  bool is_cut_;  // By a stop string, which the grammar does not hold back.
};

}  // namespace

std::optional<Error> check_output(const Grammar& grammar, const OutputParsing& parsing,
                                  const Output& output, std::string_view text) {
  const Finish::Reason reason = output.finish->reason;
  const bool stopped = reason == Finish::Reason::kStopToken || reason == Finish::Reason::kStopText;
  if (!stopped || !has_schemas(grammar)) return std::nullopt;
  try {
    return Check(grammar, output, text).run(parsing);
  } catch (const Error& error) {
    return error;
  }
}

bool has_schemas(const Grammar& grammar) { return !grammar.schemas.all.empty(); }

}  // namespace shoal
