#pragma once

#include <functional>

#include "text/grammar/schema/scalar_rules.h"
#include "text/output/formats.h"

namespace shoal::grammar {

struct JsonLayout {
  std::optional<Automaton> blanks;  // Between any two tokens. With none, ", " and ": " separate.
  bool any_order = false;           // Of required members too.
};

// What the converters of one request share, so that its limits cover them all.
struct Conversion {
  Shaper shaper;
  GrammarSize size;
  Budget automata{40'000'000};
};

// Makes one grammar for some schemas. It allows every value that they do, in the ways that a writer
// of JSON spells it, and as few others as it can. docs/agents.md has the details.
//
// It recurses once for each rule, and throws TooLarge past the request's limits.
class Converter {
 public:
  // How the members of an object are written: with these tags, or else as JSON.
  using Notation = const ArgumentTags*;
  static constexpr Notation kJson = nullptr;

  Converter(Conversion& conversion, const JsonLayout& layout);

  Symbol value(Nodes schemas);
  // A call's arguments, which are an object whatever else the schema allows.
  Symbol arguments(const Node& schema, Notation notation);
  Symbol text(const Automaton& texts) { return texts_.add(texts, {}, {}); }
  Rules& rules() { return rules_; }

 private:
  // What stands around and between the members or the items.
  struct Brackets {
    Symbol open;
    Symbol separator;
    Symbol close;
    Symbol empty;
  };
  class ObjectRules;
  class ArrayRules;

  Brackets brackets(std::string_view open, std::string_view close);
  Brackets member_brackets(Notation notation);
  Symbol choice_of(const Alternatives& alternatives, Types types);
  Symbol constant(const nlohmann::ordered_json& value, Notation notation = kJson);
  Symbol list(const Brackets& brackets, const Sequence& entries);
  Symbol object(const Shape& shape, Notation notation);
  Symbol array(const Shape& shape);
  Symbol key(const std::string& name, Notation notation);
  Symbol key_in(const Shape& names, const Automaton& within, Notation notation);
  Symbol after_key(const Nodes& schemas, Notation notation);
  // `json` gives the values that have one of some types.
  Symbol tagged_value(const ArgumentTags& tags, const Symbol& raw_text,
                      const std::function<Symbol(Types)>& json);

  Shaper& shaper_;
  Budget& automata_;
  Rules rules_;
  TextRules texts_;
  ScalarRules scalars_;
  bool any_order_;
  Symbol blanks_;
  Symbol comma_;
  Symbol colon_;
  std::map<Nodes, Symbol> values_;
};

}  // namespace shoal::grammar
