#include "server/dialects/common/constraint_fields.h"

#include <algorithm>

namespace shoal::api {
namespace {

constexpr int64_t kMaxStructures = 1024;

// SGLang takes JSON inside a string, and people also send it as it is.
Json read_object(const Field& field) {
  if (field.json().is_object()) return field.json();
  if (!field.json().is_string()) throw field.must_be("a JSON object, or one written as a string");
  try {
    return parse_body(field.text(), field.name());
  } catch (const Error& error) {
    throw Error(ErrorKind::kInvalid, error.what(), {}, field.name());
  }
}

Json read_schema(const Field& field) {
  const Json& given = field.json();
  return given.is_boolean() ? given : read_object(field);
}

// From the field of the whole constraint.
std::string path_to(const Field& part, const Field& constraint) {
  return part.name().substr(constraint.name().size());
}

// In xgrammar's notation, or in the older one that lists structures and triggers.
Pattern structural_pattern(const Field& tag) {
  if (!tag["structures"]) {
    if (!tag["format"]["type"]) throw tag.error("needs a format, or structures and triggers");
    Pattern format = tag["format"].json();
    format["path"] = format.contains("json_schema") ? ".format.json_schema" : ".format";
    return format;
  }
  Json tags = Json::array();
  for (const Field& structure : tag["structures"].items(kMaxStructures)) {
    const Field schema = structure["schema"];
    Json& entry = tags.emplace_back(Json{{"type", "tag"}});
    entry["begin"] = structure["begin"].text();
    entry["content"] =
        schema_pattern(schema ? read_schema(schema) : Json(true), path_to(schema, tag));
    entry["end"] = structure["end"].text();
  }
  Pattern pattern{{"type", "triggered_tags"}, {"tags", std::move(tags)}};
  pattern["triggers"] = tag["triggers"].json();
  pattern["at_least_one"] = tag["at_least_one"].flag(false);
  return pattern;
}

std::optional<Pattern> response_pattern(const Field& format) {
  const std::string type =
      format["type"].text(format.is_set() ? std::optional<std::string>() : "text");
  // OpenAI's place for it, and those of other APIs.
  const Field schema = format["schema"]            ? format["schema"]
                       : format["response_schema"] ? format["response_schema"]
                                                   : format["json_schema"]["schema"];
  if (type == "text" && schema) throw format["type"].must_be("json_schema beside a schema");
  if (type == "text") return std::nullopt;
  if (type == "structural_tag") return structural_pattern(format);
  if (type != "json_schema" && type != "json_object") {
    throw format["type"].must_be("text, json_object, json_schema or structural_tag");
  }
  if (!schema && !format["json_schema"].is_set() && type == "json_object")
    return content_pattern({{"type", "object"}}, "");
  return content_pattern(read_schema(schema), path_to(schema, format));
}

// Read as a schema, OpenAI's wrapper of one would allow anything.
Pattern json_schema_pattern(const Field& field) {
  const Json given = read_schema(field);
  const auto is_wrappers = [](const std::string& key) {
    return key == "schema" || key == "name" || key == "description" || key == "strict";
  };
  const bool wraps =
      given.contains("schema") && std::ranges::all_of(Field(given).keys(), is_wrappers);
  return wraps ? content_pattern(given["schema"], ".schema") : content_pattern(given, "");
}

std::optional<Pattern> pattern_in(const Field& field, std::string_view key) {
  if (!field || (field.json().is_string() && field.text().empty())) return std::nullopt;
  if (key == "response_format") return response_pattern(field);
  if (key == "json_schema") return json_schema_pattern(field);
  if (key == "regex") return regex_pattern(field.text());
  if (key == "ebnf") return ebnf_pattern(field.text());
  const Json tag = read_object(field);
  return structural_pattern(Field(tag, field.name()));
}

void add_constraint(const Field& field, std::string_view key,
                    std::optional<Constraint>& constraint) {
  std::optional<Pattern> pattern = pattern_in(field, key);
  if (!pattern) return;
  if (constraint) {
    throw field.error(fmt::format("cannot be used with {}; give one", constraint->field));
  }
  constraint = {std::move(*pattern), field.name()};
}

}  // namespace

std::optional<Constraint> read_constraint(const Field& params) {
  std::optional<Constraint> constraint;
  for (const char* key : {"response_format", "json_schema", "regex", "ebnf", "structural_tag"}) {
    add_constraint(params[key], key, constraint);
  }
  return constraint;
}

void add_response_format(const Field& format, std::optional<Constraint>& constraint) {
  add_constraint(format, "response_format", constraint);
}

}  // namespace shoal::api
