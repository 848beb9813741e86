#include "text/grammar/schema_conversion.h"

#include "base/error.h"
#include "text/grammar/json_whitespace.h"
#include "text/grammar/schema/converter.h"
#include "text/grammar/schema/reader.h"

namespace shoal {
namespace {

using namespace grammar;
using Json = nlohmann::ordered_json;
using Part = OutputSchema::Part;

constexpr int64_t kMostCountedBlanks = 256;
constexpr size_t kLongestPath = 200;

Error fault_at(const std::string& path, const std::string& problem) {
  return {ErrorKind::kInvalid, problem, {}, path};
}

Error fault_in(const OutputSchema& source, const std::string& path, const std::string& problem) {
  return fault_at(source.path + path, source.tool.empty()
                                          ? problem
                                          : fmt::format("of the tool {} {}", source.tool, problem));
}

// Clients write the formats of a structural tag, and leave out what xgrammar can infer.
Json optional_at(const Pattern& format, const char* key) { return format.value(key, Json()); }

class SchemaConversion {
 public:
  explicit SchemaConversion(const std::optional<Automaton>& blanks) : blanks_(blanks) {}

  void convert(Pattern& pattern, std::string path) {
    if (pattern.is_array()) {
      for (size_t i = 0; i < pattern.size(); ++i)
        convert(pattern[i], fmt::format("{}[{}]", path, i));
    }
    if (!pattern.is_object()) return;
    const Json own_path = optional_at(pattern, "path");
    if (own_path.is_string()) path = own_path.get<std::string>().substr(0, kLongestPath);
    if (pattern.contains("json_schema")) {
      pattern =
          ebnf_pattern(value_grammar(pattern, own_path.is_string() ? path : path + ".json_schema"));
    } else if (optional_at(pattern, "type") == "calls") {
      pattern = ebnf_pattern(calls_grammar(pattern));
    } else {
      for (const auto& part : pattern.items()) {
        if (part.value().is_structured())
          convert(part.value(), fmt::format("{}.{:.20}", path, part.key()));
      }
    }
  }

  OutputSchemas finish() {
    result_.bytes = reader_.bytes();
    return std::move(result_);
  }

 private:
  // Reads the schema, and gives what `make` makes of its root.
  template <class Make>
  Symbol add(OutputSchema source, const Json& document, const Make& make) {
    try {
      source.schema = reader_.read(document);
      source.document = document.dump();
      return make(result_.all.emplace_back(source).schema->root());
    } catch (const Error& error) {
      throw fault_in(source, error.field(), error.what());
    } catch (const TooLarge&) {
      throw fault_in(source, "",
                     "is over the limit on the size of a request's grammar; use fewer properties, "
                     "constants, alternatives or tools");
    }
  }

  void refuse_if_empty(const std::vector<bool>& productive, const Symbol& rule,
                       const OutputSchema& source) {
    if (productive[rule.rule]) return;
    const std::string path = conversion_.shaper.cause_of_emptiness(source.schema->root()).path();
    const bool wants_object = path.empty() && source.part == Part::kCall;
    throw fault_in(source, path,
                   fmt::format("allows no {}; loosen it", wants_object ? "object" : "value"));
  }

  JsonLayout layout_of(const Pattern& format) const {
    JsonLayout layout{blanks_, optional_at(format, "any_order") == true};
    const Json longest = optional_at(format, "max_whitespace_cnt");
    if (longest.is_number()) {
      layout.blanks = longest > kMostCountedBlanks
                          ? Automaton(CharSet::of(U" \t\r\n"))
                          : blanks_up_to(longest < 0 ? 0 : longest.get<int64_t>());
    }
    return layout;
  }

  std::string value_grammar(const Pattern& format, const std::string& path) {
    const Json style = optional_at(format, "style");
    const bool is_dsml = style == "deepseek_xml";
    if ((!style.is_null() && style != "json" && !is_dsml) ||
        optional_at(format, "type") == "qwen_xml_parameter") {
      throw fault_at(path, "has a style that is not supported; use json or deepseek_xml");
    }
    if (!optional_at(format, "excludes").empty()) {
      throw fault_at(path, "cannot have excludes beside it; use a pattern in the schema");
    }
    const Part part = optional_at(format, "is_content") == true ? Part::kContent
                      : is_dsml                                 ? Part::kCapturedDsml
                                                                : Part::kCaptured;
    const std::string index = std::to_string(result_.all.size());
    std::optional<Converter> converter;
    const Symbol root = add({part, path}, format["json_schema"], [&](const Node& schema) {
      converter.emplace(conversion_, layout_of(format));
      return is_dsml ? converter->arguments(schema, find_tool_format("deepseekv32")->tags)
                     : converter->value({&schema});
    });
    refuse_if_empty(converter->rules().productive(), root, result_.all.back());
    return converter->rules().to_ebnf(root, part == Part::kContent ? "" : index);
  }

  // From after the first call_begin to the last call's end. The tools share one grammar, and so the
  // rules that they have in common.
  std::string calls_grammar(const Pattern& list) {
    const ToolFormat* format = find_tool_format(list.value("format", ""));
    if (format == nullptr) throw invalid("names no known format of calls");
    result_.calls = format;
    Converter converter(conversion_, {blanks_});
    Rules& rules = converter.rules();
    const Symbol number = format->before_number.empty()
                              ? rules.empty()
                              : rules.add({{literal(format->before_number),
                                            converter.text(whole_match_automaton("[0-9]{1,5}"))}});
    const Symbol after_name = rules.add({{number, literal(format->after_name)}});

    const auto convert_arguments = [&](const Node& schema) {
      return converter.arguments(schema, format->tags);
    };
    std::optional<Symbol> any_arguments;
    std::vector<std::pair<Symbol, size_t>> checked;
    Choices calls;
    for (const Json& tool : list.at("tools")) {
      const std::string name = tool.at("name");
      if (tool.contains("json_schema")) {
        const size_t index = result_.all.size();
        checked.emplace_back(
            add({Part::kCall, tool.at("path"), name}, tool["json_schema"], convert_arguments),
            index);
      } else if (!any_arguments) {
        any_arguments = convert_arguments(anything_);
      }
      calls.push_back({literal(name), after_name,
                       tool.contains("json_schema") ? checked.back().first : *any_arguments});
    }
    const std::vector<bool> productive = rules.productive();
    for (const auto& [rule, index] : checked) refuse_if_empty(productive, rule, result_.all[index]);

    const Symbol call =
        rules.add({{literal(format->before_name), rules.add(std::move(calls)),
                    literal(fmt::format("{}{}", format->after_arguments, format->call_end))}});
    const Symbol another = rules.add(
        {{literal(fmt::format("{}{}", format->between_calls, format->call_begin)), call}});
    const Range more{0, list.value("several", false) ? Range::kNoMax : 0};
    return rules.to_ebnf(rules.add({{call, rules.repeat(another, more)}}), "");
  }

  const std::optional<Automaton>& blanks_;
  const Node anything_{};
  SchemaReader reader_;
  Conversion conversion_;
  OutputSchemas result_;
};

}  // namespace

OutputSchemas convert_schemas(Pattern& pattern, const std::optional<Automaton>& blanks) {
  SchemaConversion conversion(blanks);
  try {
    conversion.convert(pattern, "");
  } catch (const TooLarge&) {
    throw invalid(fmt::format("makes a grammar over the limit of {} rules", Rules::kMaxRules));
  }
  return conversion.finish();
}

void read_documents(OutputSchemas& schemas) {
  SchemaReader reader;
  for (OutputSchema& source : schemas.all) {
    source.schema = reader.read(Json::parse(std::exchange(source.document, {})));
  }
}

}  // namespace shoal
