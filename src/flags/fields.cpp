// How each type of field is set from a flag's values, and shown as them.

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/nearest.h"
#include "flags/command_line.h"
#include "flags/flag_table.h"
#include "flags/numbers.h"

namespace shoal {
namespace {

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

template <class T>
FlagValues shown(const T& field) {
  if constexpr (kIsList<T>) {
    FlagValues values(field.size());
    for (size_t i = 0; i < field.size(); ++i) values[i] = fmt::to_string(field[i]);
    return values;
  } else if constexpr (requires { field.has_value(); }) {
    return field ? shown(*field) : FlagValues();
  } else if constexpr (std::is_same_v<T, std::chrono::duration<double>>) {
    return shown(field.count());
  } else {
    return {fmt::to_string(field)};
  }
}

// `parse` takes the flag and one of its values.
template <class T, class Parse>
Flag& tie_to(Flag& flag, T& field, FieldType type, Parse parse) {
  SHOAL_CHECK(
      flag.names.empty() || (flag.arity != Arity::kSwitch && flag.takes_list() == kIsList<T>),
      "--{} does not take what its field holds", flag.names[0]);
  flag.field = &field;
  flag.type = type;
  flag.current = [&field] { return shown(field); };
  flag.store = [&field, parse](const Flag& given) {
    if constexpr (kIsList<T>) {
      field.clear();
      for (const std::string& value : given.values) field.push_back(parse(given, value));
    } else if constexpr (requires { field.has_value(); }) {
      field = static_cast<T::value_type>(parse(given, given.values.front()));
    } else {
      field = static_cast<T>(parse(given, given.values.front()));
    }
  };
  return flag;
}

size_t index_of_choice(const Flag& flag, const std::string& value) {
  if (const auto index = find_value(flag.choices, value)) return *index;
  std::string cause = fmt::format("{} {} is not supported", flag.source, value);
  for (const RefusedValue& refused : flag.refused_values) {
    if (find_value({&refused.value, 1}, value)) cause += fmt::format(": {}", refused.reason);
  }
  throw invalid(cause, "use " + either(flag.choices));
}

}  // namespace

Flag& FlagTable::add_switch(std::string_view spec, bool& field, bool value, std::string_view help) {
  Flag& flag = add(spec, help);
  SHOAL_CHECK(flag.arity == Arity::kSwitch, "{} is a switch", spec);
  flag.field = &field;
  flag.type = FieldType::kBool;
  flag.current = [&field, value] { return shown(field == value); };
  flag.store = [&field, value](const Flag& given) {
    if (given.is_given_as_flag() || given.values.front().find_first_of("1tTyY") == 0) field = value;
  };
  return flag;
}

Flag& FlagTable::sets(std::string_view spec, bool& field, std::string_view help) {
  return add_switch(spec, field, true, help);
}

Flag& FlagTable::clears(std::string_view spec, bool& field, std::string_view help) {
  return add_switch(spec, field, false, help);
}

template <class T>
Flag& FlagTable::integer(std::string_view spec, T& field, int64_t least, int64_t most,
                         std::string_view help) {
  return tie_to(add(spec, help), field, FieldType::kInteger,
                [least, most](const Flag& flag, const std::string& value) {
                  return parse_integer(flag.source, value, least, most);
                });
}

template <class T>
Flag& FlagTable::real(std::string_view spec, T& field, double least, double most,
                      std::string_view help) {
  return tie_to(add(spec, help), field, FieldType::kReal,
                [least, most](const Flag& flag, const std::string& value) {
                  return parse_real(flag.source, value, least, most);
                });
}

template <class T>
Flag& FlagTable::text(std::string_view spec, T& field, std::string_view help) {
  return tie_to(add(spec, help), field, FieldType::kText,
                [](const Flag& /*flag*/, const std::string& value) { return value; });
}

template <class T>
Flag& FlagTable::choice(std::string_view spec, T& field, std::vector<std::string_view> names,
                        std::string_view help) {
  Flag& entry = add(spec, help);
  entry.choices = std::move(names);
  return tie_to(entry, field, FieldType::kText, [](const Flag& flag, const std::string& value) {
    return flag.choices[index_of_choice(flag, value)];
  });
}

Flag& FlagTable::indexed(std::string_view spec, const void* field,
                         std::vector<std::string_view> names, std::function<void(size_t)> store,
                         std::function<bool(size_t)> holds, std::string_view help) {
  Flag& flag = add(spec, help);
  SHOAL_CHECK(flag.names.empty() || flag.arity == Arity::kOne, "{} takes one value", spec);
  flag.field = field;
  flag.choices = std::move(names);
  flag.store = [store = std::move(store)](const Flag& given) {
    store(index_of_choice(given, given.values.front()));
  };
  flag.current = [names = flag.choices, holds = std::move(holds)] {
    for (size_t i = 0; i < names.size(); ++i) {
      if (holds(i)) return shown(names[i]);
    }
    return FlagValues();
  };
  return flag;
}

// The types that a field may have. They are compiled here once, and not in each user.
template Flag& FlagTable::integer(std::string_view, int64_t&, int64_t, int64_t, std::string_view);
template Flag& FlagTable::integer(std::string_view, int&, int64_t, int64_t, std::string_view);
template Flag& FlagTable::integer(std::string_view, uint16_t&, int64_t, int64_t, std::string_view);
template Flag& FlagTable::integer(std::string_view, std::optional<int64_t>&, int64_t, int64_t,
                                  std::string_view);
template Flag& FlagTable::integer(std::string_view, std::optional<int>&, int64_t, int64_t,
                                  std::string_view);
template Flag& FlagTable::integer(std::string_view, std::vector<int64_t>&, int64_t, int64_t,
                                  std::string_view);
template Flag& FlagTable::real(std::string_view, double&, double, double, std::string_view);
template Flag& FlagTable::real(std::string_view, std::chrono::duration<double>&, double, double,
                               std::string_view);
template Flag& FlagTable::real(std::string_view, std::optional<double>&, double, double,
                               std::string_view);
template Flag& FlagTable::real(std::string_view, std::vector<double>&, double, double,
                               std::string_view);
template Flag& FlagTable::text(std::string_view, std::string&, std::string_view);
template Flag& FlagTable::text(std::string_view, std::optional<std::string>&, std::string_view);
template Flag& FlagTable::text(std::string_view, std::vector<std::string>&, std::string_view);
template Flag& FlagTable::choice(std::string_view, std::string&, std::vector<std::string_view>,
                                 std::string_view);
template Flag& FlagTable::choice(std::string_view, std::optional<std::string>&,
                                 std::vector<std::string_view>, std::string_view);

}  // namespace shoal
