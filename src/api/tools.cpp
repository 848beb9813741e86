#include "api/tools.h"

#include <algorithm>

#include "base/ascii.h"

namespace shoal::api {
namespace {

constexpr int64_t kMaxTools = 1024;
constexpr size_t kMaxNameBytes = 256;
constexpr int64_t kAnyNumber = INT64_MAX;

// Each of JSON Schema's types, and what Python and SQL call it.
constexpr std::array<std::pair<const char*, std::string_view>, 7> kTypes{{
    {"string", " string str text varchar char enum uuid date datetime time timestamp bytes "},
    {"integer", " integer int uint long short bigint smallint tinyint "},
    {"number", " number float double decimal real numeric "},
    {"boolean", " boolean bool "},
    {"array", " array list tuple set "},
    {"object", " object dict map "},
    {"null", " null "},
}};

const char* standard_type(const Field& type) {
  const std::string name = lower_case(type.text());
  const std::string stem = name.substr(0, name.find_first_of("0123456789[<( "));  // list[str]
  for (const auto& [standard, names] : kTypes) {
    if (names.find(" " + stem + " ") != std::string_view::npos) return standard;
  }
  throw type.must_be("string, number, integer, boolean, array, object or null");
}

// `copy` starts equal to `schema`.
void check_schema(const Field& schema, Json& copy) {
  if (copy.is_boolean()) return;
  if (!copy.is_object()) throw schema.error("must be a JSON schema");
  if (const Field type = schema["type"]; type.is_list()) {
    copy["type"].clear();
    for (const Field& item : type.items(kAnyNumber)) copy["type"].push_back(standard_type(item));
  } else if (type) {
    copy["type"] = standard_type(type);
  }
  for (const Field& name : schema["required"].items(kAnyNumber)) name.text();
  for (const char* key : {"properties", "$defs", "definitions"}) {
    const Field members = schema[key];
    for (const std::string& name : members.keys()) check_schema(members[name], copy[key][name]);
  }
  for (const char* key :
       {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}) {
    const std::vector<Field> parts = schema[key].one_or_more(kAnyNumber);
    for (size_t i = 0; i < parts.size(); ++i) {
      check_schema(parts[i], schema[key].is_list() ? copy[key][i] : copy[key]);
    }
  }
}

Json arguments_schema(Json parameters) {
  if (parameters.empty() || !parameters.is_object()) parameters = {{"type", "object"}};
  for (const char* key : {"properties", "required"}) {
    if (parameters.contains(key) && parameters[key].is_null()) parameters.erase(key);
  }
  parameters.emplace("type", "object");
  return parameters;
}

// A format can write only names that hold none of its punctuation.
void check_name(const Field& field) {
  const std::string name = field.text();
  const auto is_odd = [](unsigned char c) {
    return c < ' ' || std::string_view("\"\\<>{}`").find(static_cast<char>(c)) != std::string::npos;
  };
  if (name.empty() || name.size() > kMaxNameBytes || trim_blanks(name) != name ||
      std::ranges::any_of(name, is_odd)) {
    throw field.must_be(
        fmt::format("1 to {} bytes, without quotes, brackets or line breaks", kMaxNameBytes));
  }
}

// Returns whether the model may call tools at all.
bool read_choice(const Field& choice, ToolUse& use) {
  if (!choice || choice.json() == "auto") return true;
  if (choice.json() == "none") return false;
  if (choice.json().is_object()) {
    const Field name = choice["function"] ? choice["function"]["name"] : choice["name"];
    if (!name) throw choice.error("must give function.name");
    use.only = name.text();
    if (std::ranges::count(use.tools, use.only, &Tool::name) == 0) {
      throw name.must_be("the name of one of the tools");
    }
  } else if (choice.json() != "required") {
    throw choice.must_be(
        R"(auto, none, required or {"type": "function", "function": {"name": ...}})");
  }
  if (use.tools.empty()) throw choice.error("is \"required\", but there are no tools");
  use.required = true;
  return true;
}

}  // namespace

std::pair<std::vector<Tool>, Json> read_tools(const Field& tools) {
  std::vector<Tool> list;
  Json declarations = Json::array();
  for (const Field& tool : tools.items(kMaxTools)) {
    const Field function = tool["function"];
    check_name(function["name"]);
    Json& declared = declarations.emplace_back(tool.json())["function"];
    if (function["parameters"]) check_schema(function["parameters"], declared["parameters"]);
    const bool strict = function["strict"].flag(false);
    Json schema = arguments_schema(declared.value("parameters", Json()));
    list.push_back({declared["name"], std::move(schema), strict});
  }
  return {std::move(list), std::move(declarations)};
}

std::shared_ptr<const std::vector<ToolSignature>> signatures_of(const std::vector<Tool>& tools) {
  auto signatures = std::make_shared<std::vector<ToolSignature>>();
  for (const Tool& tool : tools) {
    signatures->emplace_back(tool.name, Field(tool.schema)["properties"].keys());
  }
  return signatures;
}

ToolUse read_tool_use(const Service& service, const Field& body) {
  ToolUse use;
  std::tie(use.tools, use.declarations) = read_tools(body["tools"]);
  use.parallel = body["parallel_tool_calls"].flag(true);
  if (!read_choice(body["tool_choice"], use) || use.tools.empty()) return {};
  use.format = service.options.replies.tool_format;
  // A grammar can force any model into a format, and this one needs no special tokens.
  if (use.format == nullptr && use.required) use.format = find_tool_format("qwen25");
  return use;
}

std::optional<Constraint> with_calls(const ToolUse& use, std::optional<Constraint> content) {
  const bool any_strict = std::ranges::any_of(use.tools, &Tool::strict);
  if (use.format == nullptr || !(use.required || any_strict || !use.parallel || content)) {
    return content;
  }
  const Json any_object{{"type", "object"}, {"additionalProperties", true}};
  std::vector<CallableTool> callable;
  for (const Tool& tool : use.tools) {
    if (use.only.value_or(tool.name) != tool.name) continue;
    callable.emplace_back(tool.name, use.required || tool.strict ? tool.schema : any_object);
  }
  const bool several = use.parallel && !use.only;
  if (use.required) return Constraint{calls_pattern(*use.format, callable, several), "tools"};
  if (!content) return Constraint{text_or_calls_pattern(*use.format, callable, several), "tools"};
  content->pattern =
      either(calls_pattern(*use.format, callable, several), std::move(content->pattern));
  return content;
}

std::string numbered_call_id(const ToolFormat& format, const std::string& name, int64_t number) {
  return fmt::format("{}{}:{}", format.before_name, name, number);
}

int64_t renumber_calls(const ToolFormat& format, Json& messages) {
  int64_t calls = 0;
  std::multimap<std::string, std::string> unanswered;  // The last turn's ids, old to new.
  for (Json& message : messages) {
    if (const auto id = message.find("tool_call_id"); id != message.end() && id->is_string()) {
      const auto [found, end] = unanswered.equal_range(id->get<std::string>());
      if (found != end) *id = unanswered.extract(found).mapped();
    }
    if (!message.contains("tool_calls")) continue;
    unanswered.clear();
    for (Json& call : message["tool_calls"]) {
      const std::string id = numbered_call_id(format, call["function"]["name"], calls++);
      if (call["id"].is_string()) unanswered.emplace(call["id"].get<std::string>(), id);
      call["id"] = id;
    }
  }
  return calls;
}

}  // namespace shoal::api
