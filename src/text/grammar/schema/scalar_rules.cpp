#include "text/grammar/schema/scalar_rules.h"

#include <fmt/format.h>

#include <functional>
#include <nlohmann/json.hpp>

#include "base/trim.h"
#include "text/tokenizer/unicode.h"

namespace shoal::grammar {
namespace {

constexpr int64_t kShortMinimum = 2;
constexpr size_t kMaxConditions = 256;  // On one number.

// An exponent stays within what a double holds. Under a bound it follows a normalised mantissa,
// which is short, so that a model that starts out of range soon has to come back into it.
Automaton number_syntax(bool is_integer, bool is_bounded) {
  constexpr std::string_view kWhole = R"(-?(0|[1-9]\d*))";
  constexpr std::string_view kExponent = R"([eE](-\d{1,3}|\+?(\d\d?|[0-2]\d\d|30[0-8])))";
  if (is_integer) return whole_match_automaton(kWhole);
  return whole_match_automaton(
      is_bounded ? fmt::format(R"({}(\.\d+)?|-?[1-9](\.\d{{1,16}})?{})", kWhole, kExponent)
                 : fmt::format(R"({}(\.\d+)?({})?)", kWhole, kExponent));
}

std::vector<const nlohmann::json*> denied_constants(const Shape& shape, Types types) {
  std::vector<const nlohmann::json*> values;
  for (const Node* atom : shape.denied) {
    if (!atom->constants) continue;
    for (const auto& [text, constant] : *atom->constants) {
      if ((type_of(*constant.value) & types) != 0) values.push_back(constant.value.get());
    }
  }
  return values;
}

// The texts that do not hold `marker`, whose first character comes in it only once, if its
// first `written` characters stand before them.
Automaton texts_without(std::string_view marker, Budget& budget, size_t written = 0) {
  std::u32string letters;
  for (size_t at = 0; at < marker.size();) letters += next_character(marker, at);
  std::vector<CharSet> sets;
  for (const char32_t letter : letters) sets.emplace_back(letter, letter);
  const std::vector<CharSet> classes = Automaton::partition(std::move(sets), budget);
  const auto step = [&](size_t matched, size_t of_class) {
    const CharSet& set = classes[of_class];
    matched = set.contains(letters[matched]) ? matched + 1 : set.contains(letters[0]) ? 1 : 0;
    return matched < letters.size() ? std::optional(matched) : std::nullopt;
  };
  return Automaton::explore(classes, written, step, [](size_t) { return true; }, budget);
}

}  // namespace

Symbol ScalarRules::number(const Shape& shape) {
  const Types types = shape.types & kNumber;
  std::vector<Bound> bounds;
  std::vector<std::pair<Decimal, bool>> divisors;  // And whether their multiples are wanted.
  if (types == kFraction) divisors.emplace_back(Decimal::parse("1"), false);
  for (const auto& [node, evaluates] : shape.parts) {
    bounds.insert(bounds.end(), node->bounds.begin(), node->bounds.end());
    if (node->divisor) divisors.emplace_back(*node->divisor, true);
  }
  for (const Node* atom : shape.denied) {
    if (atom->divisor) divisors.emplace_back(*atom->divisor, false);
  }
  for (const nlohmann::json* value : denied_constants(shape, kNumber)) {
    bounds.push_back({Decimal::parse(value->dump()), true, false, true});
  }

  std::string key = std::to_string(types);
  std::vector<std::function<Automaton()>> conditions;
  if (automata_.is_spent() || bounds.size() + divisors.size() > kMaxConditions) {
    bounds.clear();
    divisors.clear();
  }
  for (const Bound& bound : bounds) {
    key += fmt::format(" {} {} {} {}", bound.limit.text(), bound.below, bound.equal, bound.above);
    conditions.emplace_back([&] { return numbers_within(bound, automata_); });
  }
  for (const auto& [divisor, wanted] : divisors) {
    key += fmt::format(" {} {}", divisor.text(), wanted);
    conditions.emplace_back([&] { return multiples_of(divisor, wanted, automata_); });
  }
  if (const auto known = numbers_.find(key); known != numbers_.end()) return known->second;

  const std::pair kind{types == kInteger, !conditions.empty()};
  if (!syntaxes_.contains(kind)) syntaxes_[kind] = number_syntax(kind.first, kind.second);
  std::vector<Automaton> stages{syntaxes_[kind]};
  for (const auto& condition : conditions) {
    try {
      stages.push_back(stages.back().intersect(condition(), automata_));
    } catch (const TooLarge&) {
      continue;
    }
  }
  for (; stages.size() > 1; stages.pop_back()) {
    if (const auto rule = texts_.try_add(stages.back(), {}, {})) return numbers_[key] = *rule;
  }
  return numbers_[key] = texts_.add(stages[0], {}, {});
}

Automaton ScalarRules::filtered(const Shape& shape, Automaton texts, bool rough) {
  const auto filter = [&](const PatternPtr& pattern, bool wanted) {
    if (pattern) texts = pattern->filter(texts, wanted, rough, automata_);
  };
  for (const auto& [node, evaluates] : shape.parts) {
    filter(node->pattern, true);
    filter(node->format, true);
  }
  for (const Node* atom : shape.denied) filter(atom->pattern, false);
  std::vector<std::string> words;
  for (const nlohmann::json* value : denied_constants(shape, kString)) words.push_back(*value);
  if (words.empty() || rough) return texts;
  return texts.subtract(Automaton::of_words(words, automata_), automata_);
}

// Raw text must not hold its end tag. It is kept from the tag's start, up to the first character
// outside ASCII. Following that multiplies the states of a count, so a counted text goes without
// that one character. A tag in ASCII has none that a text could spare.
std::optional<Symbol> ScalarRules::try_string(const Automaton& texts, Range length,
                                              const Quoting& quoting) {
  automata_.spend(texts.steps_to_copy());
  const std::string_view closer = trimmed(quoting.closer);
  if (quoting.escapes || closer.empty()) return texts_.try_add(texts, length, quoting);
  size_t end = 0;
  char32_t rare = 0;
  while (rare < 0x80 && end < closer.size()) rare = next_character(closer, end);
  if (!texts.alphabet().contains(rare)) return texts_.try_add(texts, length, quoting);
  const bool is_counted = length.has_max() || length.min > kShortMinimum;
  const bool is_ascii_tag = rare == '>';
  if (is_counted && is_ascii_tag && texts == Automaton(CharSet::all()))
    return try_counted_to_bracket(length, quoting);
  if (!is_counted || is_ascii_tag) {
    const Automaton safe =
        texts.intersect(texts_without(closer.substr(0, end), automata_), automata_);
    const std::optional<Symbol> rule = texts_.try_add(safe, length, quoting);
    if (rule || is_ascii_tag) return rule;
  }
  return texts_.try_add(texts.intersect(Automaton(~CharSet(rare, rare)), automata_), length,
                        quoting);
}

// Any text without the end tag. It is counted only until it holds a "<".
std::optional<Symbol> ScalarRules::try_counted_to_bracket(Range length, const Quoting& quoting) {
  const Automaton plain(~CharSet::of(U"<"));
  std::optional<Symbol> whole = texts_.try_add(plain, length, quoting);
  if (!whole || length.empty() || length.max == 0) return whole;
  const auto head = texts_.try_add(plain, {0, length.after(1).max}, {false, "<"});
  const auto tail =
      texts_.try_add(texts_without(trimmed(quoting.closer), automata_, 1), {}, quoting);
  if (!head || !tail) return std::nullopt;
  return rules_.add({{*whole}, {*head, *tail}});
}

Symbol ScalarRules::string(const Shape& shape, const Quoting& quoting, const Automaton& within) {
  const Range length = shape.range(&Node::length);
  const auto first_that_fits = [&](const auto& make_texts) -> std::optional<Symbol> {
    try {
      const Automaton texts = make_texts();
      for (const Range& kept : {length, Range{length.min}, Range{}}) {
        if (const auto rule = try_string(texts, kept, quoting)) return rule;
      }
    } catch (const TooLarge&) {
      return std::nullopt;
    }
    return std::nullopt;
  };
  for (const bool rough : {false, true}) {
    if (auto rule = first_that_fits([&] { return filtered(shape, within, rough); })) return *rule;
  }
  for (const Automaton& texts : {within, Automaton()}) {
    if (auto rule = first_that_fits([&] { return texts; })) return *rule;
  }
  Budget enough(INT32_MAX);
  if (quoting.escapes) return texts_.add(Automaton(), {}, quoting);
  const std::string_view closer = trimmed(quoting.closer);
  return texts_.add(texts_without(closer.empty() ? ">" : closer, enough), {}, quoting);
}

}  // namespace shoal::grammar
