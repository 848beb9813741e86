#include "api/json_schema.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/ascii.h"

namespace shoal::api {
namespace {

constexpr int64_t kAnyNumber = INT64_MAX;
constexpr int64_t kMaxTypes = 16;
constexpr int64_t kMaxRequired = 4096;
constexpr int64_t kLargestDivisor = 1024;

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

using Keys = std::initializer_list<const char*>;
using Rewrite = std::function<void(const Field& original, Json& copy)>;

// Rewrites every schema in `schema`, the innermost first. `copy` starts equal to it.
void rewrite_each(const Field& schema, Json& copy, const Rewrite& rewrite) {
  if (copy.is_boolean()) return;
  if (!copy.is_object()) throw schema.error("must be a JSON schema");
  for (const char* key : {"properties", "patternProperties", "$defs", "definitions"}) {
    const Field members = schema[key];
    for (const std::string& name : members.keys()) {
      rewrite_each(members[name], copy[key][name], rewrite);
    }
  }
  for (const char* key :
       {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}) {
    const std::vector<Field> parts = schema[key].one_or_more(kAnyNumber);
    for (size_t i = 0; i < parts.size(); ++i) {
      rewrite_each(parts[i], schema[key].is_list() ? copy[key][i] : copy[key], rewrite);
    }
  }
  rewrite(schema, copy);
}

const char* standard_type(const Field& type) {
  const std::string name = lower_case(type.text());
  const std::string stem = name.substr(0, name.find_first_of("0123456789[<( "));  // list[str]
  for (const auto& [standard, names] : kTypes) {
    if (names.find(" " + stem + " ") != std::string_view::npos) return standard;
  }
  throw type.must_be("string, number, integer, boolean, array, object or null");
}

void standardise(const Field& schema, Json& copy) {
  if (const Field type = schema["type"]; type.is_list()) {
    copy["type"].clear();
    for (const Field& item : type.items(kMaxTypes)) copy["type"].push_back(standard_type(item));
  } else if (type) {
    copy["type"] = standard_type(type);
  }
  for (const Field& name : schema["required"].items(kAnyNumber)) name.text();
}

// Null if the schema has none of them.
const char* first_of(const Json& schema, Keys keys) {
  const auto* found = std::ranges::find_if(keys, [&](auto key) { return schema.contains(key); });
  return found == keys.end() ? nullptr : *found;
}

bool has_type(const Json& schema, const char* type) {
  const Json types = schema.value("type", Json());
  return std::ranges::count(types, Json(type)) > 0;
}

const char* bound_in(const Json& schema) {
  return first_of(schema, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"});
}

const char* shape_in(const Json& schema) {
  return first_of(schema, {"properties", "items", "prefixItems"});
}

// xgrammar reads only the branches of these, and takes a longer allOf to allow anything.
const char* branching_in(const Json& schema) {
  return first_of(schema, {"anyOf", "oneOf", "allOf"});
}

bool loses_branches(const Json& schema) {
  return branching_in(schema) != nullptr &&
         (shape_in(schema) != nullptr || schema.value("allOf", Json()).size() > 1);
}

const char* unenforced_keyword(const Json& schema) {
  if (const char* key = first_of(schema, {"not", "if", "contains", "dependencies",
                                          "dependentRequired", "dependentSchemas"})) {
    return key;
  }
  if (schema.value("uniqueItems", Json()) == true) return "uniqueItems";
  if (const Json divisor = schema.value("multipleOf", Json()); !divisor.is_null()) {
    const bool simple = divisor.is_number_integer() && divisor <= kLargestDivisor;
    if (!simple || has_type(schema, "number") || bound_in(schema) != nullptr) return "multipleOf";
  }
  const char* length = first_of(schema, {"minLength", "maxLength"});
  if (length != nullptr && first_of(schema, {"pattern", "format"}) != nullptr) return length;
  if (loses_branches(schema)) return branching_in(schema);

  const Json target = schema.value("$ref", Json());
  if (target.is_string() && target != "#" && !target.get<std::string>().starts_with("#/")) {
    return "$ref";
  }
  if (target.is_null() && branching_in(schema) == nullptr) return nullptr;
  for (const char* beside : {length, bound_in(schema), shape_in(schema)}) {
    if (beside != nullptr) return beside;
  }
  return first_of(schema, {"required", "pattern", "minItems", "maxItems"});
}

// xgrammar allows only the members that a schema lists, which helps a model to keep to them. Where
// none are listed, that would leave only {} or [].
void restate_members(Json& schema) {
  if (schema.value("items", Json()).is_array()) {  // How earlier drafts write a tuple.
    Json tuple = schema["items"];
    schema.erase("items");
    schema["prefixItems"] = std::move(tuple);
  }
  if (has_type(schema, "array") && shape_in(schema) == nullptr) schema["items"] = true;
  const bool lists_members =
      first_of(schema, {"properties", "patternProperties", "unevaluatedProperties"}) != nullptr;
  if (has_type(schema, "object") && !lists_members) schema.emplace("additionalProperties", true);
}

// xgrammar passes over a required name that has no entry in "properties". Only a plain type is
// copied to such a name, as nested copies would grow without bound.
void list_required_members(const Field& original, Json& schema) {
  const std::vector<std::string> keys = original["properties"].keys();
  std::set<std::string> listed(keys.begin(), keys.end());
  const Json others = schema.value("additionalProperties", Json());
  const bool plain = others.is_object() && others.size() == 1 && others.contains("type");
  for (const Field& name : original["required"].items(kMaxRequired)) {
    if (listed.insert(name.text()).second) {
      schema["properties"][name.text()] = plain ? others : Json(true);
    }
  }
}

void restate_branches(Json& schema) {
  if (loses_branches(schema)) {
    for (const char* key : {"anyOf", "oneOf", "allOf"}) schema.erase(key);
    if (schema.contains("properties")) schema.emplace("additionalProperties", true);
  }
  const char* key = branching_in(schema);
  if (key == nullptr || !schema.contains("type")) return;
  const Json type = schema["type"];
  for (Json& branch : schema[key]) {
    if (branch.is_object() && branch.emplace("type", Json(type)).second) restate_members(branch);
  }
}

}  // namespace

Json with_standard_types(const Field& schema) {
  Json copy = schema.json();
  rewrite_each(schema, copy, standardise);
  return copy;
}

Json enforceable_schema(const Field& schema, bool strict) {
  Json whole = schema.json();
  int64_t objects = 0;
  rewrite_each(schema, whole, [&](const Field& original, Json& copy) {
    standardise(original, copy);
    for (const char* key : {"type", "properties", "required", "items", "additionalProperties"}) {
      if (!original[key]) copy.erase(key);  // Clients send nulls.
    }
    if (const char* key = strict ? unenforced_keyword(copy) : nullptr) {
      throw original[key].error("cannot be enforced here; remove it, or leave out \"strict\"");
    }
    restate_branches(copy);
    restate_members(copy);
    list_required_members(original, copy);
    // xgrammar takes two schemas for one if they differ only under keys such as "title" and
    // "description", even where those name properties.
    if (copy.contains("properties")) copy["$anchor"] = ++objects;
  });
  return whole;
}

}  // namespace shoal::api
