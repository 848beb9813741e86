#pragma once

// A JSON Schema after reading: checked, with references resolved and older spellings restated.

#include <deque>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <set>

#include "text/grammar/schema/decimal.h"
#include "text/grammar/schema/string_pattern.h"
#include "text/output/json_types.h"

namespace shoal::grammar {

// A value of "enum" or "const".
struct Constant {
  std::shared_ptr<const nlohmann::ordered_json> written;
  std::shared_ptr<const nlohmann::json> value;
};

struct Node;
using Nodes = std::vector<const Node*>;
using PatternPtr = std::shared_ptr<const StringPattern>;

// One schema or subschema. A null pointer or an empty list stands for an absent keyword.
struct Node {
  const Node* parent = nullptr;
  std::string step;  // From the parent, such as ".properties.a".

  Types types = kAnyType;                                    // None for the schema `false`.
  std::optional<std::map<std::string, Constant>> constants;  // By canonical_text.

  std::vector<Bound> bounds;
  std::optional<Decimal> divisor;

  Range length;
  PatternPtr pattern;
  PatternPtr format;

  Range item_count;
  Nodes prefix_items;
  const Node* items = nullptr;
  const Node* contains = nullptr;
  Range contained{1};
  bool unique_items = false;
  const Node* unevaluated_items = nullptr;

  Range member_count;
  bool lists_properties = false;
  std::vector<std::string> property_order;  // The keys of `properties`.
  std::map<std::string, const Node*> properties;
  std::vector<std::pair<PatternPtr, const Node*>> pattern_properties;
  const Node* additional_properties = nullptr;
  const Node* property_names = nullptr;
  const Node* unevaluated_properties = nullptr;
  std::vector<std::string> required;
  std::vector<std::pair<std::string, const Node*>> dependents;  // Apply if that member is there.

  Nodes all_of;  // With the targets of references.
  Nodes any_of;
  Nodes one_of;
  const Node* negated = nullptr;
  const Node* condition = nullptr;
  const Node* if_true = nullptr;
  const Node* if_false = nullptr;

  std::string path() const;  // From the root, whose own is empty.
  void add_property(const std::string& name, const Node* schema);
  // What properties, patternProperties and additionalProperties ask of a member.
  void add_schemas_of_member(const std::string& name, Nodes& schemas, Budget& budget) const;
};

// The nodes of one document. No cycle among them applies a node to the same value twice.
class Schema {
 public:
  explicit Schema(std::deque<Node> nodes) : nodes_(std::move(nodes)) {}
  Schema(const Schema&) = delete;
  Schema& operator=(const Schema&) = delete;

  const Node& root() const { return nodes_.front(); }

 private:
  std::deque<Node> nodes_;
};

Types type_of(const nlohmann::json& value);
// Equal for just the values that JSON Schema holds equal, such as 1 and 1.0.
std::string canonical_text(const nlohmann::json& value);

}  // namespace shoal::grammar
