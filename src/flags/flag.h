#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

using Environment = std::function<std::optional<std::string>(const char* name)>;
using FlagValues = std::vector<std::string>;

enum class Treatment {
  kHonoured,
  kNoEffect,  // Accepted with one log line. It cannot change the output.
  kRefused,
};

enum class Arity { kSwitch, kOne, kOneOrMore, kAny };

enum class FieldType { kBool, kInteger, kReal, kText };

// Where a flag matters, besides the process that was given it.
enum class Sharing {
  kNone,
  kRanks,  // The node's ranks get it. It may differ between nodes, as a path does.
  kNodes,  // Nodes must agree on it. Ranks do not get it.
  kRanksAndNodes,
};

struct FlagSection {
  std::string_view title;
  Sharing sharing = Sharing::kNone;  // Unless an entry says otherwise.
};

// A value that SGLang takes and Shoal does not.
struct RefusedValue {
  std::string_view value;
  std::string_view reason;
};

// One entry of a FlagTable: a flag, an environment variable, or a flag with a variable behind it.
// Its views are of string literals.
struct Flag {
  // For a default that is not simply the field's first value.
  Flag& by_default(std::string_view text);
  Flag& shared(Sharing with);
  // Its value is never shown, compared, or put on another command line.
  Flag& secret();
  // A config file may not leave it blank, since the server would then run unprotected.
  Flag& never_blank();
  // Its values may start the command line, without its name. A table's first such entry gets them.
  Flag& bare();
  // FlagTable::command_line() leaves it out.
  Flag& not_repeated();
  // The docs leave it out.
  Flag& unlisted();
  // Says why these values, separated by spaces, are not among its choices.
  Flag& refusing(std::string_view spaced_values, std::string_view reason);
  // Runs once the field is set from a flag or a variable, whose name it gets. It may change the
  // field, or throw an Error.
  Flag& checked(std::function<void(const std::string& source)> function);

  bool is_given() const { return !source.empty(); }
  bool is_given_as_flag() const { return source.starts_with("--"); }
  bool takes_list() const { return arity == Arity::kOneOrMore || arity == Arity::kAny; }
  bool goes_to_ranks() const {
    return sharing == Sharing::kRanks || sharing == Sharing::kRanksAndNodes;
  }
  bool nodes_must_agree() const {
    return sharing == Sharing::kNodes || sharing == Sharing::kRanksAndNodes;
  }

  std::vector<std::string_view> names;  // Without dashes, the usual one first. May be empty.
  std::string_view variable;
  Arity arity = Arity::kSwitch;
  bool repeats_add_up = false;
  std::string_view value_name;
  // What it takes, if that is one of a few. For a refused flag, the values that ask for nothing.
  std::vector<std::string_view> choices;
  std::vector<RefusedValue> refused_values;
  Treatment treatment = Treatment::kHonoured;
  std::string_view help;  // What it does, or why it does not.
  std::string_view default_text;
  std::string_view section;
  Sharing sharing = Sharing::kNone;
  bool is_secret = false;
  bool may_be_blank = true;
  bool may_be_bare = false;
  bool is_repeated = true;
  bool is_listed = true;
  bool is_config_file = false;

  const void* field = nullptr;  // Null if it sets none, and then the functions are empty too.
  FieldType type = FieldType::kText;
  std::function<void(const Flag&)> store;  // Sets the field from `values`.
  std::function<FlagValues()> current;     // The field's value, as it would be given.
  std::function<void(const std::string& source)> check;

  // After parsing: "--name" or the variable as it was spelt, and what that gave.
  std::string source;
  FlagValues values;
  bool was_refused = false;  // It then counts as not given.
};

}  // namespace shoal
