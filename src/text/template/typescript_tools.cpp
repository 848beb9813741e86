#include "text/template/typescript_tools.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

// The model was trained on this exact form, Python's spellings of True and None included.
namespace shoal::typescript {
namespace {

using jinja::Value;
using Type = Value::Type;

struct NoSuchForm : std::exception {};

void require(bool holds) {
  if (!holds) throw NoSuchForm();
}

// Undefined if there is none.
Value keyword(const Value& schema, const char* key) {
  const Value* found = schema.is(Type::kDict) ? find_entry(schema.entries(), key) : nullptr;
  return found != nullptr ? *found : Value();
}

bool is_given(const Value& value) { return value.is_defined() && !value.is_none(); }

const std::string& string_in(const Value& value) {
  require(value.is_string());
  return value.string();
}

const jinja::Items& items_in(const Value& value) {
  require(value.has_items());
  return value.items();
}

const jinja::Entries& entries_in(const Value& value) {
  require(value.is(Type::kDict));
  return value.entries();
}

std::string union_of(const jinja::Items& items, const auto& spell) {
  std::vector<std::string> parts;
  for (const Value& item : items) parts.push_back(spell(item));
  return fmt::format("{}", fmt::join(parts, " | "));
}

// The keyword that decides how a schema is written.
std::string_view form_of(const Value& schema) {
  for (const char* key : {"$ref", "anyOf", "enum", "type"}) {
    if (keyword(schema, key).is_defined()) return key;
  }
  return {};
}

std::string description_of(const Value& schema, const std::string& indent) {
  const Value description = keyword(schema, "description");
  if (!description.truthy()) return {};
  std::string text;
  for (const auto line : std::views::split(string_in(description), '\n')) {
    if (!line.empty()) text.append(indent).append("// ").append(line.begin(), line.end());
    text += '\n';
    jinja::check_value_bytes(text.size());
  }
  return text;
}

// The description, and a line of the bounds that apply to the type.
std::string comments_of(const Value& schema, const std::string& indent) {
  constexpr std::pair<std::string_view, const char*> kBounds[] = {
      {"array", "maxItems"},   {"array", "minItems"},   {"integer", "maximum"},
      {"integer", "minimum"},  {"number", "maximum"},   {"number", "minimum"},
      {"string", "maxLength"}, {"string", "minLength"}, {"string", "pattern"}};
  std::string text = description_of(schema, indent);
  const Value type = keyword(schema, "type");
  if (form_of(schema) != "type" || !type.is_string()) return text;
  std::vector<std::string> bounds;
  for (const auto& [bounded, key] : kBounds) {
    if (const Value bound = keyword(schema, key); bounded == type.string() && bound.is_defined())
      bounds.push_back(fmt::format("{}: {}", key, to_text(bound).str()));
  }
  if (!bounds.empty()) text += fmt::format("{}// {}\n", indent, fmt::join(bounds, ", "));
  return text;
}

// An enum may have one type beside null, and its values must be of that type.
std::string enum_of(const Value& schema) {
  Value type = keyword(schema, "type");
  if (type.has_items()) {
    const jinja::Items types = type.items();
    require(types.size() == 1 || (types.size() == 2 && contains(type, "null")));
    type = equal(types[0], "null") ? types.back() : types[0];
  }
  const std::string name = type.is_string() ? type.string() : "";
  return union_of(items_in(keyword(schema, "enum")), [&](const Value& value) {
    require(value.is_none() || (name == "string"    ? value.is_string()
                                : name == "number"  ? value.is_number()
                                : name == "integer" ? value.is_integral()
                                                    : name != "boolean" || value.is(Type::kBool)));
    return value.is_string() ? fmt::format("\"{}\"", value.string()) : to_text(value).str();
  });
}

// One of a list of types, which shows no more of the schema.
std::string listed_type(const Value& type) {
  const std::string& name = string_in(type);
  if (name == "integer") return "number";
  if (name == "object") return "{}";
  if (name == "array") return "Array<any>";
  require(name == "string" || name == "number" || name == "boolean" || name == "null");
  return name;
}

struct Member {
  std::string text;
  bool optional = true;
};

std::string braced(const std::vector<Member>& members, const std::string& indent) {
  if (members.empty()) return "{}";
  return fmt::format("{{\n{}\n{}}}",
                     fmt::join(members | std::views::transform(&Member::text), ",\n"), indent);
}

// Writes one function, after an interface for each of its definitions.
class FunctionWriter {
 public:
  std::string write(const Value& function) {
    const Value given = keyword(function, "parameters");
    const Value parameters = given.truthy() ? given : Value(jinja::Entries());
    require(parameters.is(Type::kDict));
    std::string argument = object(parameters, "");
    const std::vector<std::string> names = names_;  // Those within definitions are left out.
    std::string text;
    if (refers_to_root_) {
      argument = "parameters";
      text = fmt::format("interface parameters {}\n", braced(properties(parameters, "  "), ""));
    }
    const jinja::Variables schemas = definitions_;
    for (const std::string& name : names) {
      const Value& schema = schemas.at(name);
      require(schema.is(Type::kDict));
      text +=
          fmt::format("{}interface {} {}\n", description_of(schema, ""), name, type(schema, ""));
    }
    const Value name = keyword(function, "name");
    return fmt::format("{}{}type {} = (_: {}) => any;\n", text, description_of(function, ""),
                       name.is_defined() ? to_text(name).str() : "function", argument);
  }

 private:
  // Indents make the text larger than the schema, and each level copies what is within it.
  std::string counted(std::string text) {
    written_ += std::ssize(text);
    jinja::check_value_bytes(written_);
    return text;
  }

  std::string type(const Value& schema, const std::string& indent) {
    if (schema.is(Type::kBool)) return schema.truthy() ? "any" : "null";
    if (entries_in(schema).empty()) return "any";
    const std::string_view form = form_of(schema);
    if (form == "$ref") return reference(string_in(keyword(schema, "$ref")));
    if (form == "enum") return enum_of(schema);
    if (form == "anyOf") {
      return counted(union_of(items_in(keyword(schema, "anyOf")),
                              [&](const Value& option) { return type(option, indent); }));
    }
    const Value named = keyword(schema, "type");
    if (named.has_items()) return union_of(named.items(), listed_type);
    const std::string& name = string_in(named);
    if (name == "object") return counted(object(schema, indent));
    if (name == "array") return counted(array(keyword(schema, "items"), indent));
    return name == "integer" ? "number" : name;
  }

  std::string reference(const std::string& target) {
    if (target == "#") {
      refers_to_root_ = true;
      return "parameters";
    }
    std::string name = target.substr(target.rfind('/') + 1);
    require(target.starts_with("#/$defs/") && definitions_.contains(name));
    return name;
  }

  std::string array(const Value& item, const std::string& indent) {
    if (!item.truthy()) return "Array<any>";
    const std::string inner = indent + "  ";
    const std::string comments = comments_of(item, inner);
    if (comments.empty()) return fmt::format("Array<{}>", type(item, indent));
    return fmt::format("Array<\n{}{}{}\n{}>", comments, inner, type(item, inner), indent);
  }

  // Required members come first, and the type of any others last.
  std::string object(const Value& schema, const std::string& indent) {
    if (const Value definitions = keyword(schema, "$defs"); definitions.truthy()) {
      for (const auto& [name, definition] : entries_in(definitions)) {
        if (definitions_.insert_or_assign(name.string(), definition).second)
          names_.push_back(name.string());
      }
    }
    const std::string inner = indent + "  ";
    std::string others;
    if (const Value extra = keyword(schema, "additionalProperties"); is_given(extra)) {
      const bool closed = extra.is(Type::kBool) && !extra.truthy();
      others = fmt::format("{}[k: string]: {}", inner, closed ? "never" : type(extra, inner));
    }
    std::vector<Member> members = properties(schema, inner);
    std::ranges::stable_sort(members, {}, &Member::optional);
    if (!others.empty()) members.push_back({others});
    return braced(members, indent);
  }

  std::vector<Member> properties(const Value& schema, const std::string& indent) {
    const Value listed = keyword(schema, "properties");
    if (!listed.is_defined()) return {};
    std::set<std::string> required;
    if (const Value names = keyword(schema, "required"); names.is_defined()) {
      for (const Value& name : items_in(names)) required.insert(string_in(name));
    }
    std::vector<Member> members;
    for (const auto& [name, property] : entries_in(listed)) {
      std::string text = comments_of(property, indent);
      if (const Value usual = keyword(property, "default"); is_given(usual)) {
        text += fmt::format("{}// Default: {}\n", indent,
                            (usual.is_number() ? to_text(usual) : to_json(usual, {})).str());
      }
      const bool optional = !required.contains(name.string());
      text += fmt::format("{}{}{}: {}", indent, name.string(), optional ? "?" : "",
                          type(property, indent));
      members.push_back({counted(std::move(text)), optional});
    }
    return members;
  }

  jinja::Variables definitions_;
  std::vector<std::string> names_;  // Of the definitions, in the order that they were met.
  bool refers_to_root_ = false;
  int64_t written_ = 0;
};

MarkedText functions_of(const Value& tools) {
  MarkedText text;
  for (const Value& tool : items_in(tools)) {
    const Value kind = keyword(tool, "type");
    const Value function = keyword(tool, "function");
    if (!equal(kind, "function") || !function.truthy()) continue;
    require(function.is(Type::kDict));
    // Every string of a tool has the same mark.
    const auto runs = kind.text().runs();
    text.append(MarkedText(FunctionWriter().write(function), runs.empty() ? Mark{} : runs[0].mark));
    jinja::check_value_bytes(text.size());
  }
  return text;
}

}  // namespace
}  // namespace shoal::typescript

namespace shoal {

std::optional<MarkedText> typescript_tools(const jinja::Value& tools) {
  try {
    const MarkedText functions = typescript::functions_of(tools);
    if (functions.size() == 0) return std::nullopt;
    return concatenated("# Tools\n\n## functions\nnamespace functions {\n", functions, "}\n");
  } catch (const typescript::NoSuchForm&) {
    return std::nullopt;
  }
}

}  // namespace shoal
