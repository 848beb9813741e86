#include "text/grammar/schema/type_names.h"

#include <array>

#include "base/ascii.h"

namespace shoal::grammar {
namespace {

struct TypeName {
  std::string_view standard;
  Types types;
  std::string_view spellings;
};

constexpr std::array<TypeName, 7> kTypeNames{{
    {"string", kString,
     " string str text varchar char enum uuid date datetime time timestamp bytes "},
    {"integer", kInteger, " integer int uint long short bigint smallint tinyint "},
    {"number", kNumber, " number float double decimal real numeric "},
    {"boolean", kBoolean, " boolean bool "},
    {"array", kArray, " array list tuple set "},
    {"object", kObject, " object dict map "},
    {"null", kNull, " null "},
}};

const TypeName* find_type_name(std::string_view name) {
  const std::string stem = lower_case(name.substr(0, name.find_first_of("0123456789[<( ")));
  for (const TypeName& known : kTypeNames) {
    if (known.spellings.find(" " + stem + " ") != std::string_view::npos) return &known;
  }
  return nullptr;
}

}  // namespace

std::optional<std::string_view> standard_type_name(std::string_view name) {
  const TypeName* found = find_type_name(name);
  return found != nullptr ? std::optional(found->standard) : std::nullopt;
}

std::optional<Types> types_named(std::string_view name) {
  const TypeName* found = find_type_name(name);
  return found != nullptr ? std::optional(found->types) : std::nullopt;
}

}  // namespace shoal::grammar
