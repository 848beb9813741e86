#include "text/grammar/schema/signature.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/schema/references.h"
#include "text/grammar/schema/type_names.h"

namespace shoal::grammar {
namespace {

// Reads each subschema once, however often it is referred to.
class SignatureReader {
 public:
  using Json = nlohmann::ordered_json;

  explicit SignatureReader(const Json& root) : root_(root) {}

  // A parameter that several branches list may have the type of any of them.
  void add_parameters(const Json& schema, ToolSignature& tool, int depth = 0) {
    if (!schema.is_object() || depth > kDeepest || !visited_.insert(&schema).second) return;
    if (const Json& listed = member(schema, "properties"); listed.is_object()) {
      for (const auto& item : listed.items()) {
        widen(tool.parameters.try_emplace(item.key(), ArgumentType{0}).first->second,
              type_of_schema(item.value(), 0));
      }
    }
    if (const Json& more = member(schema, "additionalProperties"); more.is_object()) {
      widen(tool.others, type_of_schema(more, 0));
    }
    for (const Json& matching : member(schema, "patternProperties")) {
      widen(tool.others, type_of_schema(matching, 0));
    }
    for (const char* key : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& branch : member(schema, key)) add_parameters(branch, tool, depth + 1);
    }
    for (const char* key : {"then", "else"}) add_parameters(member(schema, key), tool, depth + 1);
    add_parameters(target_of(schema), tool, depth + 1);
  }

 private:
  static constexpr int kDeepest = 32;
  static constexpr size_t kMostStrings = 32;
  static constexpr size_t kLongestString = 64;

  const Json& member(const Json& schema, std::string_view key) const {
    const auto found = schema.find(key);
    return found == schema.end() ? absent_ : *found;
  }

  static void add_strings(ArgumentType& type, const ArgumentType& from) {
    for (const std::string& text : from.strings) {
      if (type.strings.size() < kMostStrings) type.strings.insert(text);
    }
  }

  static void widen(ArgumentType& type, const ArgumentType& more) {
    type.types |= more.types;
    add_strings(type, more);
  }

  static void narrow(ArgumentType& type, const ArgumentType& also) {
    type.types &= also.types;
    add_strings(type, also);
  }

  static ArgumentType type_of_constant(const Json& value) {
    if (value.is_string()) {
      const auto& text = value.get_ref<const std::string&>();
      return text.size() > kLongestString ? ArgumentType{kString} : ArgumentType{kString, {text}};
    }
    return {value.is_number() ? kNumber : types_named(value.type_name()).value_or(kAnyType)};
  }

  static Types stated_types(const Json& names) {
    Types types = 0;
    for (const Json& name : names) {  // One, or a list of them.
      types |= name.is_string() ? types_named(name.get_ref<const std::string&>()).value_or(kAnyType)
                                : kNull;
    }
    return types == 0 ? kAnyType : types;
  }

  const Json& target_of(const Json& schema) {
    const Json& reference = member(schema, "$ref");
    if (!reference.is_string() || is_unindexable_) return absent_;
    try {
      is_unindexable_ = !references_;
      if (!references_) references_.emplace(root_);
      is_unindexable_ = false;
      const References::Resource* from = references_->resource_of(schema);
      if (from == nullptr) from = references_->resource_of(root_);
      return *references_->resolve(*from, reference).schema;
    } catch (const Error&) {
      return absent_;
    }
  }

  ArgumentType type_of_schema(const Json& schema, int depth) {
    if (!schema.is_object() || depth > kDeepest) return {};
    if (const auto [known, is_new] = types_.try_emplace(&schema); !is_new) return known->second;
    ArgumentType type{stated_types(member(schema, "type"))};
    if (schema.contains("const")) narrow(type, type_of_constant(schema["const"]));
    for (const std::string_view key : {"enum", "anyOf", "oneOf"}) {
      const Json& choices = member(schema, key);
      if (!choices.is_array() || choices.empty()) continue;
      ArgumentType any{0};
      for (const Json& choice : choices) {
        widen(any, key == "enum" ? type_of_constant(choice) : type_of_schema(choice, depth + 1));
      }
      narrow(type, any);
    }
    for (const Json& part : member(schema, "allOf")) narrow(type, type_of_schema(part, depth + 1));
    narrow(type, type_of_schema(target_of(schema), depth + 1));
    if (member(schema, "nullable") == true) type.types |= kNull;
    return types_[&schema] = type;
  }

  const Json& root_;
  const Json absent_;
  std::optional<References> references_;
  bool is_unindexable_ = false;
  std::set<const Json*> visited_;
  std::map<const Json*, ArgumentType> types_;
};

}  // namespace

ToolSignature signature_of(const std::string& name, const nlohmann::ordered_json& schema) {
  ToolSignature tool{name, {}, {0}};
  SignatureReader(schema).add_parameters(schema, tool);
  if (tool.others.types == 0) tool.others = {};
  return tool;
}

}  // namespace shoal::grammar
