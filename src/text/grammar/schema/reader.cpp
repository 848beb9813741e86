#include "text/grammar/schema/reader.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "text/grammar/schema/references.h"
#include "text/grammar/schema/type_names.h"

namespace shoal::grammar {
namespace {

using Json = nlohmann::ordered_json;
using Resource = References::Resource;

constexpr double kLargestCount = 0x1p53;  // No output comes near it.

// A keyword's value, or a part of it, with its place for errors.
struct Keyword {
  const Node& node;
  std::string step;
  const Json* value;

  explicit operator bool() const { return value != nullptr && !value->is_null(); }
  const Json* operator->() const { return value; }

  Error error(const std::string& problem) const {
    return {ErrorKind::kInvalid, problem, {}, node.path() + step};
  }
  void must_be(bool holds, const char* expected) const {
    if (!holds) throw error(fmt::format("must be {}", expected));
  }

  std::string text() const {
    must_be(value->is_string(), "a string");
    return *value;
  }
  Decimal number() const {
    must_be(value->is_number(), "a number");
    return Decimal::parse(value->dump());
  }
  int64_t count(int64_t fallback) const {
    if (!*this) return fallback;
    const double count = value->is_number() ? value->get<double>() : -1;
    must_be(count >= 0 && count == std::floor(count), "a whole number that is not negative");
    return static_cast<int64_t>(std::min(count, kLargestCount));
  }
  std::vector<Keyword> items() const {
    std::vector<Keyword> items;
    if (!*this) return items;
    must_be(value->is_array(), "a list");
    for (const Json& item : *value) {
      items.push_back({node, fmt::format("{}[{}]", step, items.size()), &item});
    }
    return items;
  }
  std::vector<std::pair<std::string, Keyword>> members() const {
    std::vector<std::pair<std::string, Keyword>> members;
    if (!*this) return members;
    must_be(value->is_object(), "an object");
    for (const auto& member : value->items()) {
      members.emplace_back(
          member.key(),
          Keyword{node, fmt::format("{}.{:.100}", step, member.key()), &member.value()});
    }
    return members;
  }
};

struct Keywords {
  const Node& node;
  const Json& schema;

  Keyword operator[](const char* key) const {
    const auto found = schema.find(key);
    if (found == schema.end()) return {node, {}, nullptr};
    return {node, std::string(".") + key, &*found};
  }
  Range range(const char* min, const char* max, int64_t usual_min = 0) const {
    return {(*this)[min].count(usual_min), (*this)[max].count(Range::kNoMax)};
  }
};

Types read_type(const Keyword& type) {
  if (type->is_null()) return kNull;  // As YAML reads [string, null].
  if (lower_case(type.text()) == "any") return kAnyType;
  const std::optional<Types> types = types_named(type.text());
  type.must_be(types.has_value(), "string, number, integer, boolean, array, object or null");
  return types.value();
}

void read_types(const Keywords& keywords, Node& node) {
  const Keyword type = keywords["type"];
  if (!type) return;
  node.types = type->is_array() ? 0 : read_type(type);
  if (type->is_array()) {
    for (const Keyword& item : type.items()) node.types |= read_type(item);
  }
  if (const Keyword nullable = keywords["nullable"]; nullable && *nullable.value == true) {
    node.types |= kNull;
  }
}

void read_constants(const Keywords& keywords, Node& node) {
  const auto keep_only = [&](const std::vector<Keyword>& listed) {
    std::map<std::string, Constant> kept;
    for (const Keyword& item : listed) {
      auto value = std::make_shared<const nlohmann::json>(*item.value);
      const std::string text = canonical_text(*value);
      if (node.constants && !node.constants->contains(text)) continue;
      kept.try_emplace(text, std::make_shared<const Json>(*item.value), std::move(value));
    }
    node.constants = std::move(kept);
  };
  if (const Keyword listed = keywords["enum"]) keep_only(listed.items());
  if (const Keyword only = keywords["const"]; only.value != nullptr) keep_only({only});
}

void read_number_keywords(const Keywords& keywords, Node& node) {
  for (const bool upper : {false, true}) {
    const Keyword limit = keywords[upper ? "maximum" : "minimum"];
    const Keyword exclusive = keywords[upper ? "exclusiveMaximum" : "exclusiveMinimum"];
    const bool is_flag = exclusive && exclusive->is_boolean();  // As in draft 4.
    if (limit) {
      node.bounds.push_back({limit.number(), upper, !is_flag || *exclusive.value == false, !upper});
    }
    if (exclusive && !is_flag) node.bounds.push_back({exclusive.number(), upper, false, !upper});
  }
  if (const Keyword divisor = keywords["multipleOf"]) {
    node.divisor = divisor.number();
    divisor.must_be(node.divisor->sign() > 0, "above 0");
  }
}

// Those that apply to the same value as `node`.
Nodes in_place(const Node& node) {
  Nodes nodes{node.negated, node.condition, node.if_true, node.if_false};
  std::erase(nodes, nullptr);
  for (const Nodes* list : {&node.all_of, &node.any_of, &node.one_of}) {
    nodes.insert(nodes.end(), list->begin(), list->end());
  }
  for (const auto& [name, dependent] : node.dependents) nodes.push_back(dependent);
  return nodes;
}

void refuse_cycles(const Node& node, std::map<const Node*, bool>& finished) {
  const auto [entry, is_new] = finished.emplace(&node, false);
  if (!is_new && !entry->second) {
    throw Keyword{node}.error("refers to itself with no member or item between; break the cycle");
  }
  if (!is_new) return;
  for (const Node* part : in_place(node)) refuse_cycles(*part, finished);
  entry->second = true;
}

}  // namespace

class SchemaReader::Document {
 public:
  Document(SchemaReader& reader, const Json& document) : reader_(reader), references_(document) {
    read(document, nullptr, "", {references_.resource_of(document)});
  }

  std::shared_ptr<const Schema> finish() {
    std::map<const Node*, bool> finished;
    for (const Node& node : nodes_) refuse_cycles(node, finished);
    return std::make_shared<const Schema>(std::move(nodes_));
  }

 private:
  // A $dynamicRef goes to the outermost anchor of its name on the way to it, so a subschema is read
  // once for each set of those.
  using Anchors = std::map<std::string, const Json*>;
  struct Scope {
    const Resource* resource = nullptr;
    const Anchors* anchors = nullptr;
  };

  Scope enter(const Resource& resource, const Scope& outer) {
    if (outer.anchors != nullptr && outer.resource == &resource) return outer;
    Anchors anchors = outer.anchors != nullptr ? *outer.anchors : Anchors();
    anchors.insert(resource.dynamic_anchors.begin(), resource.dynamic_anchors.end());
    reader_.reading_.spend(64 * anchors.size());
    return {&resource, &*anchor_sets_.insert(std::move(anchors)).first};
  }

  Node& new_node(const Node* parent, std::string step) {
    if (++reader_.nodes_ > kMaxNodes) {
      throw invalid(fmt::format("is over the limit of {} subschemas a request", kMaxNodes));
    }
    return nodes_.emplace_back(parent, std::move(step));
  }

  const Node* read(const Json& schema, const Node* parent, std::string step, Scope scope) {
    const Resource* home = references_.resource_of(schema);
    scope = enter(home != nullptr ? *home : *scope.resource, scope);
    const Node*& known = known_[{&schema, scope.anchors}];
    if (known != nullptr) return known;
    Node& node = new_node(parent, std::move(step));
    known = &node;
    if (schema.is_boolean()) {
      node.types = schema == true ? kAnyType : 0;
      return &node;
    }
    Keyword{node}.must_be(schema.is_object(), "a JSON schema");
    reader_.reading_.spend(4 * schema.size());
    const Keywords keywords{node, schema};
    read_types(keywords, node);
    read_constants(keywords, node);
    if (node.constants) {
      for (const auto& [text, constant] : *node.constants) reader_.reading_.spend(16 + text.size());
    }
    read_number_keywords(keywords, node);
    read_string_keywords(keywords, node);
    read_array_keywords(keywords, node, scope);
    read_object_keywords(keywords, node, scope);
    read_applicators(keywords, node, scope);
    return &node;
  }

  const Node* child(const Keyword& keyword, const Scope& scope) {
    return keyword ? read(*keyword.value, &keyword.node, keyword.step, scope) : nullptr;
  }

  // In a list or a map, null is no way to leave a schema out.
  const Node* entry(const Keyword& keyword, const Scope& scope) {
    keyword.must_be(static_cast<bool>(keyword), "a JSON schema");
    return child(keyword, scope);
  }

  Nodes children(const Keyword& list, const Scope& scope) {
    Nodes nodes;
    for (const Keyword& item : list.items()) nodes.push_back(entry(item, scope));
    return nodes;
  }

  PatternPtr pattern(const Keyword& place, const std::string& source) {
    reader_.reading_.spend(source.size());
    try {
      return reader_.pattern(source);
    } catch (const Error& error) {
      throw place.error(fmt::format("is not a valid regular expression: {}", error.what()));
    }
  }

  std::vector<std::string> names(const Keyword& list) {
    std::vector<std::string> names;
    for (const Keyword& name : list.items()) {
      reader_.reading_.spend(8 + names.emplace_back(name.text()).size());
    }
    return names;
  }

  void read_string_keywords(const Keywords& keywords, Node& node) {
    node.length = keywords.range("minLength", "maxLength");
    if (const Keyword source = keywords["pattern"]) node.pattern = pattern(source, source.text());
    if (const Keyword format = keywords["format"]) {
      const std::optional<std::string> source = format_expression(format.text());
      if (source) node.format = pattern(format, *source);
    }
  }

  void read_array_keywords(const Keywords& keywords, Node& node, const Scope& scope) {
    node.item_count = keywords.range("minItems", "maxItems");
    const bool old_tuple = keywords["items"] && keywords["items"]->is_array();
    node.prefix_items = children(keywords[old_tuple ? "items" : "prefixItems"], scope);
    node.items = child(keywords[old_tuple ? "additionalItems" : "items"], scope);
    node.contains = child(keywords["contains"], scope);
    node.contained = keywords.range("minContains", "maxContains", 1);
    node.unevaluated_items = child(keywords["unevaluatedItems"], scope);
    if (const Keyword unique = keywords["uniqueItems"]) {
      unique.must_be(unique->is_boolean(), "true or false");
      node.unique_items = *unique.value;
    }
  }

  void read_object_keywords(const Keywords& keywords, Node& node, const Scope& scope) {
    node.member_count = keywords.range("minProperties", "maxProperties");
    const Keyword required = keywords["required"];
    if (required && !required->is_boolean()) node.required = names(required);
    for (const auto& [name, schema] : keywords["properties"].members()) {
      node.lists_properties = true;
      reader_.reading_.spend(name.size());
      node.add_property(name, entry(schema, scope));
      const Keyword flag = Keywords{node, *schema.value}["required"];  // As in draft 3.
      if (flag && *flag.value == true) node.required.push_back(name);
    }
    for (const auto& [source, schema] : keywords["patternProperties"].members()) {
      node.pattern_properties.emplace_back(pattern(schema, source), entry(schema, scope));
    }
    node.additional_properties = child(keywords["additionalProperties"], scope);
    node.property_names = child(keywords["propertyNames"], scope);
    node.unevaluated_properties = child(keywords["unevaluatedProperties"], scope);
    for (const char* key : {"dependentRequired", "dependentSchemas", "dependencies"}) {
      for (const auto& [name, dependent] : keywords[key].members()) {
        reader_.reading_.spend(name.size());
        if (!dependent->is_array()) {
          node.dependents.emplace_back(name, entry(dependent, scope));
          continue;
        }
        Node& requirement = new_node(&node, dependent.step);
        requirement.required = names(dependent);
        node.dependents.emplace_back(name, &requirement);
      }
    }
  }

  const Node* follow(const Keyword& reference, bool dynamic, const Scope& scope) {
    const std::string text = reference.text();
    reader_.reading_.spend(text.size());
    References::Target target;
    try {
      target = references_.resolve(*scope.resource, text);
    } catch (const Error& error) {
      throw reference.error(error.what());
    }
    if (dynamic && target.resource->dynamic_anchors.contains(target.fragment)) {
      const auto outermost = scope.anchors->find(target.fragment);
      if (outermost != scope.anchors->end()) target.schema = outermost->second;
    }
    const Resource* home = references_.resource_of(*target.schema);
    const Scope inside = enter(home != nullptr ? *home : *target.resource, scope);
    if (!text.starts_with("#/"))
      return read(*target.schema, &reference.node, reference.step, inside);
    std::ranges::replace(target.fragment, '/', '.');
    return read(*target.schema, nullptr, fmt::format("{:.300}", target.fragment), inside);
  }

  void read_applicators(const Keywords& keywords, Node& node, const Scope& scope) {
    for (const char* key : {"$ref", "$dynamicRef", "$recursiveRef"}) {
      const Keyword reference = keywords[key];
      if (reference) node.all_of.push_back(follow(reference, reference.step != ".$ref", scope));
    }
    for (const Node* part : children(keywords["allOf"], scope)) node.all_of.push_back(part);
    for (const auto& [key, list] : {std::pair{"anyOf", &node.any_of}, {"oneOf", &node.one_of}}) {
      *list = children(keywords[key], scope);
      keywords[key].must_be(!keywords[key] || !list->empty(), "a list of one or more schemas");
    }
    node.negated = child(keywords["not"], scope);
    node.condition = child(keywords["if"], scope);
    if (node.condition == nullptr) return;
    node.if_true = child(keywords["then"], scope);
    node.if_false = child(keywords["else"], scope);
  }

  SchemaReader& reader_;
  References references_;
  std::deque<Node> nodes_;
  std::set<Anchors> anchor_sets_;
  std::map<std::pair<const Json*, const Anchors*>, const Node*> known_;
};

std::shared_ptr<const Schema> SchemaReader::read(const Json& document) {
  try {
    return Document(*this, document).finish();
  } catch (const TooLarge&) {
    throw invalid("is over the limit on the work of reading it; use fewer patterns and constants");
  }
}

int64_t SchemaReader::bytes() const {
  return nodes_ * int64_t{sizeof(Node)} + 4 * reading_.spent() + automata_.spent();
}

PatternPtr SchemaReader::pattern(const std::string& source) {
  PatternPtr& known = patterns_[source];
  if (!known) known = std::make_shared<StringPattern>(source, unicode_, reading_, automata_);
  return known;
}

}  // namespace shoal::grammar
