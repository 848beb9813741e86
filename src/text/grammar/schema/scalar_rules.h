#pragma once

#include "text/grammar/schema/shapes.h"
#include "text/grammar/schema/text_rules.h"

namespace shoal::grammar {

// Rules for the numbers and strings of a shape. What is too costly to compile is left out, a step
// at a time.
class ScalarRules {
 public:
  // `automata` is what a request may spend on those.
  ScalarRules(Rules& rules, TextRules& texts, Budget& automata)
      : rules_(rules), texts_(texts), automata_(automata) {}

  Symbol number(const Shape& shape);
  // After what opens it. It is also one of `within`, unless that too has to be left out.
  Symbol string(const Shape& shape, const Quoting& quoting, const Automaton& within = Automaton());

 private:
  std::optional<Symbol> try_string(const Automaton& texts, Range length, const Quoting& quoting);
  std::optional<Symbol> try_counted_to_bracket(Range length, const Quoting& quoting);
  Automaton filtered(const Shape& shape, Automaton texts, bool rough);

  Rules& rules_;
  TextRules& texts_;
  Budget& automata_;
  std::map<std::string, Symbol> numbers_;  // By their conditions.
  std::map<std::pair<bool, bool>, Automaton> syntaxes_;
};

}  // namespace shoal::grammar
