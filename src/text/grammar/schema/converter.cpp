#include "text/grammar/schema/converter.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace shoal::grammar {
namespace {

using Json = nlohmann::ordered_json;

Quoting json_string() { return {true, "\""}; }
std::string key_lead(const ArgumentTags& tags) {
  return fmt::format("{}{}", tags.begin, tags.before_key);
}
std::string value_closer(const ArgumentTags& tags) {
  return fmt::format("{}{}", tags.padding, tags.end);
}
CharSet tagged_key_characters() { return ~CharSet::of(U"\"<>"); }

bool allows_any_string(const Shape& shape) {
  return shape.denied.empty() && std::ranges::all_of(shape.parts, [](const Shape::Part& part) {
           return part.node->length == Range() && !part.node->pattern && !part.node->format;
         });
}

std::set<std::string> spellings_of(const Json& scalar) {
  std::set<std::string> texts{scalar.dump()};
  if (scalar.is_string()) texts.insert(scalar.dump(-1, ' ', /*ensure_ascii=*/true));
  if (scalar.is_number()) texts.insert(Decimal::parse(scalar.dump()).text());
  return texts;
}

bool is_denied(const Shape& shape, const std::string& word) {
  return std::ranges::any_of(shape.denied, [&](const Node* atom) {
    return atom->constants && atom->constants->contains(word);
  });
}

}  // namespace

Converter::Converter(Conversion& conversion, const JsonLayout& layout)
    : shaper_(conversion.shaper),
      automata_(conversion.automata),
      rules_(conversion.size),
      texts_(rules_, conversion.size),
      scalars_(rules_, texts_, automata_),
      any_order_(layout.any_order),
      blanks_(layout.blanks ? text(*layout.blanks) : rules_.empty()),
      comma_(rules_.add({{blanks_, literal(layout.blanks ? "," : ", "), blanks_}})),
      colon_(rules_.add({{blanks_, literal(layout.blanks ? ":" : ": "), blanks_}})) {}

Symbol Converter::value(Nodes schemas) {
  schemas = Shaper::normalised(std::move(schemas));
  const auto convert = [&] { return choice_of(shaper_.expand(schemas), kAnyType); };
  if (const auto known = values_.find(schemas); known != values_.end()) return known->second;
  // Only what holds other values can recur. The rest goes without a rule of its own, so that equal
  // schemas get equal rules.
  const auto holds_values = [](const Shape& shape) {
    return (shape.types & (kArray | kObject)) != 0;
  };
  const Alternatives& alternatives = shaper_.expand(schemas);
  if (std::ranges::none_of(alternatives.shapes, holds_values)) {
    return values_[schemas] = convert();
  }
  // Recursive schemas can meet in exponentially many ways.
  if (schemas.size() > 1 && !rules_.has_room_for(1)) return value({});
  return rules_.define(values_, schemas, [&] { return Choices{{convert()}}; });
}

Symbol Converter::choice_of(const Alternatives& alternatives, Types types) {
  std::set<Sequence> choices;
  std::set<std::string> words;
  for (const Constant* listed : alternatives.constants) {
    if ((type_of(*listed->value) & types) == 0) continue;
    if (listed->value->is_structured()) {
      choices.insert({constant(*listed->written)});
    } else {
      words.merge(spellings_of(*listed->written));
    }
  }
  for (const Shape& shape : alternatives.shapes) {
    const auto allows = [&](Types type) { return (shape.types & types & type) != 0; };
    for (const auto& [type, word] :
         {std::pair{kNull, "null"}, {kBoolean, "true"}, {kBoolean, "false"}}) {
      if (allows(type) && !is_denied(shape, word)) words.insert(word);
    }
    if (allows(kNumber)) choices.insert({scalars_.number(shape)});
    if (allows(kString)) choices.insert({literal("\""), scalars_.string(shape, json_string())});
    if (allows(kArray)) choices.insert({array(shape)});
    if (allows(kObject)) choices.insert({object(shape, kJson)});
  }
  if (!words.empty()) choices.insert({rules_.one_of(words)});
  return rules_.add({choices.begin(), choices.end()});
}

Symbol Converter::arguments(const Node& schema, Notation notation) {
  const Alternatives& alternatives = shaper_.expand({&schema});
  Choices choices;
  for (const Constant* listed : alternatives.constants) {
    if (listed->written->is_object()) choices.push_back({constant(*listed->written, notation)});
  }
  for (const Shape& shape : alternatives.shapes) {
    if ((shape.types & kObject) != 0) choices.push_back({object(shape, notation)});
  }
  return rules_.add(std::move(choices));
}

Converter::Brackets Converter::brackets(std::string_view open, std::string_view close) {
  return {rules_.add({{literal(open), blanks_}}), comma_, rules_.add({{blanks_, literal(close)}}),
          rules_.add({{literal(open), blanks_, literal(close)}})};
}

Converter::Brackets Converter::member_brackets(Notation notation) {
  if (notation == kJson) return brackets("{", "}");
  const Symbol breaks = texts_.add(Automaton(CharSet::of(U" \t\n")), {0, 8}, {});
  return {breaks, breaks, breaks, breaks};
}

Symbol Converter::list(const Brackets& brackets, const Sequence& entries) {
  if (entries.empty()) return brackets.empty;
  Sequence whole;
  for (const Symbol& entry : entries) {
    whole.insert(whole.end(), {whole.empty() ? brackets.open : brackets.separator, entry});
  }
  whole.push_back(brackets.close);
  return rules_.add({whole});
}

Symbol Converter::constant(const Json& value, Notation notation) {
  if (!value.is_structured()) return rules_.one_of(spellings_of(value));
  Sequence entries;
  for (auto part = value.begin(); part != value.end(); ++part) {
    const Symbol json = constant(*part);
    if (value.is_array()) {
      entries.push_back(json);
    } else if (notation == kJson) {
      entries.push_back(rules_.add({{key(part.key(), notation), colon_, json}}));
    } else {
      Choices raw;
      if (part->is_string()) raw = {{literal(part->get<std::string>() + value_closer(*notation))}};
      const auto if_of = [&](Types types) {
        return (type_of(*part) & types) != 0 ? json : rules_.add({});
      };
      entries.push_back(rules_.add(
          {{key(part.key(), notation), tagged_value(*notation, rules_.add(raw), if_of)}}));
    }
  }
  return list(value.is_array() ? brackets("[", "]") : member_brackets(notation), entries);
}

Symbol Converter::key(const std::string& name, Notation notation) {
  if (notation != kJson) {
    return rules_.add(
        {{literal(key_lead(*notation)), literal(name + std::string(notation->after_key))}});
  }
  const std::set<std::string> spellings = spellings_of(name);
  return spellings.size() == 1 ? literal(*spellings.begin()) : rules_.one_of(spellings);
}

Symbol Converter::key_in(const Shape& names, const Automaton& within, Notation notation) {
  if (notation == kJson) {
    return rules_.add({{literal("\""), scalars_.string(names, json_string(), within)}});
  }
  Automaton writable(tagged_key_characters());
  try {
    writable = within.intersect(writable, automata_);
  } catch (const TooLarge&) {
    writable = Automaton(tagged_key_characters());
  }
  return rules_.add(
      {{literal(key_lead(*notation)),
        scalars_.string(names, {false, std::string(notation->after_key)}, writable)}});
}

Symbol Converter::after_key(const Nodes& schemas, Notation notation) {
  if (notation == kJson) return rules_.add({{colon_, value(schemas)}});
  const Alternatives& alternatives = shaper_.expand(schemas);
  const Quoting quoting{false, value_closer(*notation)};
  std::set<std::string> words;
  for (const Constant* listed : alternatives.constants) {
    if (listed->value->is_string()) words.insert(listed->value->get<std::string>());
  }
  Choices raw{{rules_.one_of(words), literal(quoting.closer)}};
  for (const Shape& shape : alternatives.shapes) {
    if ((shape.types & kString) == 0) continue;
    // Such a string can hold the padding, which the model is then free to leave out.
    const Quoting unpadded{false, std::string(notation->end)};
    raw.push_back({scalars_.string(shape, allows_any_string(shape) ? unpadded : quoting)});
  }
  return tagged_value(*notation, rules_.add(std::move(raw)),
                      [&](Types types) { return choice_of(alternatives, types & ~kString); });
}

Symbol Converter::tagged_value(const ArgumentTags& tags, const Symbol& raw_text,
                               const std::function<Symbol(Types)>& json) {
  const auto lead = [&](std::string_view type) {
    return literal(fmt::format("{}{}{}", type, tags.value_begin, tags.padding));
  };
  Choices choices{{lead(tags.string_type), raw_text}};
  const auto add = [&](std::string_view type, Types types) {
    choices.push_back({lead(type), json(types), literal(value_closer(tags))});
  };
  if (tags.names_json_types) {
    for (const auto& [name, types] : kJsonTypes) {
      if (types != kString) add(fmt::format(" type=\"{}\"", name), types);
    }
  } else {
    add(tags.json_type, kAnyType);
  }
  return rules_.add(std::move(choices));
}

}  // namespace shoal::grammar
