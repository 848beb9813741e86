#include "server/dialects/common/tool_fields.h"

#include <algorithm>

#include "base/trim.h"
#include "text/grammar/schema/type_names.h"

namespace shoal::api {
namespace {

constexpr size_t kMaxNameBytes = 256;

// A tool that lists no parameters takes none.
Json arguments_schema(const Field& parameters) {
  Json schema = parameters ? parameters.json() : Json::object();
  if (!schema.is_object()) return schema;
  const auto says_nothing = [&](const std::string& key) {
    return key == "type" || key == "title" || key == "description" || key == "$schema" ||
           schema[key].empty();
  };
  if ((schema.empty() || schema.contains("properties")) &&
      !schema.contains("additionalProperties") &&
      std::ranges::all_of(Field(schema).keys(), says_nothing)) {
    schema["additionalProperties"] = false;
  }
  return schema;
}

// The model knows JSON Schema's names best. Whatever else a schema holds is left as it is.
void standardise_types(Json& schema) {
  if (schema.is_array()) std::ranges::for_each(schema, standardise_types);
  if (!schema.is_object()) return;
  if (schema.contains("type")) {
    for (Json& type : schema["type"]) {  // One, or a list of them.
      const auto name =
          type.is_string() ? grammar::standard_type_name(type.get<std::string>()) : std::nullopt;
      if (name) type = *name;
    }
  }
  for (const char* key : {"properties", "patternProperties", "$defs", "definitions"}) {
    if (schema.contains(key)) std::ranges::for_each(schema[key], standardise_types);
  }
  for (const char* key :
       {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}) {
    if (schema.contains(key)) standardise_types(schema[key]);
  }
}

void allow(const Field& tool, ToolUse& use) {
  const Field name = tool["function"] ? tool["function"]["name"] : tool["name"];
  if (!name) throw tool.error("must give function.name");
  allow_tool(name, name.text(), use);
}

// Returns whether the model may call tools at all.
bool read_choice(const Field& choice, ToolUse& use) {
  if (!choice || choice.json() == "auto") return true;
  if (choice.json() == "none") return false;
  if (choice.json().is_object() && choice["type"].text("") == "allowed_tools") {
    const Field subset = choice["allowed_tools"] ? choice["allowed_tools"] : choice;
    for (const Field& tool : subset["tools"].items(kMaxTools)) allow(tool, use);
    if (use.allowed.empty()) throw subset["tools"].must_be("a list of one or more tools");
    const std::string mode = subset["mode"].text("auto");
    if (mode == "auto") return true;
    if (mode != "required") throw subset["mode"].must_be("auto or required");
  } else if (choice.json().is_object()) {
    allow(choice, use);
    use.parallel = false;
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
    check_tool_name(function["name"]);
    Json& declared = declarations.emplace_back(tool.json())["function"];
    const Field parameters = function["parameters"];
    for (const char* other : {"input_schema", "inputSchema"}) {
      if (!parameters && function[other]) throw function[other].error("must be named parameters");
    }
    if (parameters) standardise_types(declared["parameters"]);
    list.push_back({declared["name"], arguments_schema(parameters), parameters.name(),
                    function["strict"].flag(tool["strict"].flag(false))});
  }
  return {std::move(list), std::move(declarations)};
}

ToolUse read_tool_use(const Service& service, const Field& body) {
  if (const Field old = body["functions"]; old.is_set()) {
    throw old.error("is not supported; send them as tools");
  }
  ToolUse use;
  std::tie(use.tools, use.declarations) = read_tools(body["tools"]);
  use.parallel = body["parallel_tool_calls"].flag(true);
  const bool may_call = read_choice(body["tool_choice"], use);
  return settled(service, std::move(use), may_call);
}

// A format can write only names that hold none of its punctuation.
void check_tool_name(const Field& field) {
  const std::string name = field.text();
  const auto is_odd = [](unsigned char c) {
    return c < ' ' || std::string_view("\"\\<>{}`").find(static_cast<char>(c)) != std::string::npos;
  };
  if (name.empty() || name.size() > kMaxNameBytes || trimmed(name) != name ||
      std::ranges::any_of(name, is_odd)) {
    throw field.must_be(
        fmt::format("1 to {} bytes, without quotes, brackets or line breaks", kMaxNameBytes));
  }
}

Json add_tool(const ToolFields& tool, ToolUse& use) {
  check_tool_name(tool.name);
  if (std::ssize(use.tools) == kMaxTools) {
    throw tool.name.error(fmt::format("is past the limit of {} tools", kMaxTools));
  }
  const std::string name = tool.name_prefix + tool.name.text();
  if (has_tool(use, name)) throw tool.name.error("is the name of another tool too");
  if (tool.parameters && !tool.parameters.json().is_object())
    throw tool.parameters.must_be("a JSON schema");
  Json function{{"name", name}};
  if (!tool.description.empty()) function["description"] = tool.description;
  // Templates expect some.
  function["parameters"] = tool.parameters
                               ? tool.parameters.json()
                               : Json{{"type", "object"}, {"properties", Json::object()}};
  standardise_types(function["parameters"]);
  use.tools.push_back(
      {name, arguments_schema(tool.parameters), tool.parameters.name(), tool.strict});
  return {{"type", "function"}, {"function", std::move(function)}};
}

bool has_tool(const ToolUse& use, const std::string& name) {
  return std::ranges::count(use.tools, name, &Tool::name) > 0;
}

void remove_tool(const std::string& name, bool from_head, ToolUse& use) {
  std::erase_if(use.tools, [&](const Tool& tool) { return tool.name == name; });
  if (!from_head || use.declarations.empty()) return;
  std::erase_if(use.declarations.get_ref<Json::array_t&>(),
                [&](const Json& declaration) { return declaration["function"]["name"] == name; });
}

void check_hosted_tool(const Field& tool, const char* usual) {
  if (tool["name"] && (tool["parameters"] || tool["input_schema"])) {
    throw tool["type"].must_be(fmt::format("that of a function, as in {}", usual));
  }
}

void allow_tool(const Field& from, const std::string& name, ToolUse& use) {
  if (!has_tool(use, name)) throw from.must_be("the name of one of the tools");
  use.allowed.insert(name);
}

ToolUse settled(const Service& service, ToolUse use, bool may_call) {
  if (!may_call || use.tools.empty()) return {};
  use.format = service.options.replies.tool_format;
  // A grammar can force any model into a format, and this one needs no special tokens.
  if (use.format == nullptr && use.required) use.format = find_tool_format("qwen25");
  return use;
}

}  // namespace shoal::api
