#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/refusals.h"
#include "flags/flag.h"

namespace shoal {

// The command that has a flag of exactly this name, if any does.
using FlagOwner = std::function<std::optional<std::string_view>(std::string_view name)>;

// A command's flags and environment variables, each tied to the field that it sets. The field's
// first value is its default. Parsing, help, docs/flags.md, /server_info, the ranks' command lines
// and the nodes' comparison all read these entries.
//
// A `spec` is `name|alias`, and then what it takes: nothing for a switch, `=N` for one value, `+N`
// for one or more, `*N` for any number, and `&N` for any number where repeats add up. N is the
// value's name in the help. A name in capitals is a variable, which counts if the flag is not
// given. SGL_ may stand for SGLANG_.
class FlagTable {
 public:
  template <class T>
  using Meanings = std::vector<std::pair<std::string_view, T>>;

  explicit FlagTable(Environment environment = {});  // Without one, no variable is set.
  FlagTable(const FlagTable&) = delete;
  FlagTable& operator=(const FlagTable&) = delete;
  ~FlagTable();

  // The entries that follow go under this title, after any that it has already.
  FlagSection section(std::string_view title, Sharing sharing = Sharing::kNone);

  // Each of these adds an entry, and returns a reference that lasts until the next is added.
  // fields.cpp lists the types of field.
  Flag& sets(std::string_view spec, bool& field, std::string_view help);
  Flag& clears(std::string_view spec, bool& field, std::string_view help);
  template <class T>
  Flag& integer(std::string_view spec, T& field, int64_t least, int64_t most,
                std::string_view help);
  template <class T>
  Flag& real(std::string_view spec, T& field, double least, double most, std::string_view help);
  template <class T>
  Flag& text(std::string_view spec, T& field, std::string_view help);
  // Takes one of `names` in any case, and stores it as it is spelt there.
  template <class T>
  Flag& choice(std::string_view spec, T& field, std::vector<std::string_view> names,
               std::string_view help);
  // Stores what the name means. A value is shown by the first name that means it.
  template <class T>
  Flag& mapped(std::string_view spec, T& field, const Meanings<T>& meanings,
               std::string_view help) {
    std::vector<std::string_view> names(meanings.size());
    for (size_t i = 0; i < names.size(); ++i) names[i] = meanings[i].first;
    return indexed(
        spec, &field, std::move(names),
        [&field, meanings](size_t i) { field = meanings[i].second; },
        [&field, meanings](size_t i) { return field == meanings[i].second; }, help);
  }

  // Adds --config.
  void config_file();
  // `specs` are separated by spaces. In place of a value's name, a refused flag lists the values
  // that ask for nothing, with commas between them.
  void ignore(std::string_view specs, std::string_view reason);
  void refuse(std::string_view specs, std::string_view reason);
  // For the docs: a variable that is read by another program's rules, and so sets no one field.
  void describe(std::string_view variable, std::string_view help);

  // An object that lives as long as the table, for entries to set.
  template <class T>
  T& keep() {
    kept_.push_back(std::make_shared<T>());
    return *static_cast<T*>(kept_.back().get());
  }
  // For what depends on several flags. Steps run in order, once every field is set.
  void then(std::function<void()> step);

  // Reads a command line as Python's argparse does, with any --config file and the variables
  // beneath it. Throws an Error that names each flag that is unknown, malformed or refused. A
  // name that has an `owner` is never taken for an abbreviation.
  void parse(std::span<const std::string> words, const FlagOwner& owner = {});

  // Makes parse() return in spite of such flags. The command's body must then throw refusals().
  void defer_refusals() { defers_refusals_ = true; }
  const Refusals& refusals() const { return refusals_; }
  // False if a word could not be read, so that any field may lack the value that was meant.
  bool is_understood() const { return is_understood_; }

  // Whether a flag or a variable set this field.
  bool given(const void* field) const;
  bool refused(const void* field) const;  // Whether one tried to, with a value that was refused.
  const Flag* first_given(const FlagSection& section) const;  // Or null.

  // Lines for the log: what was given and does nothing, or was taken as something else.
  void note(std::string line);
  const std::vector<std::string>& notes() const { return notes_; }

  const std::vector<Flag>& entries() const { return entries_; }
  const Environment& environment() const { return environment_; }
  // The flags that were given, outside one section, in a form that a shell reads back.
  std::string command_line(const FlagSection& left_out) const;

 private:
  Flag& add(std::string_view spec, std::string_view help);
  Flag& add_switch(std::string_view spec, bool& field, bool value, std::string_view help);
  Flag& indexed(std::string_view spec, const void* field, std::vector<std::string_view> names,
                std::function<void(size_t)> store, std::function<bool(size_t)> holds,
                std::string_view help);
  void read_variable(Flag& flag) const;
  void apply(Flag& flag);

  Environment environment_;
  FlagSection section_;
  std::vector<Flag> entries_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::function<void()>> steps_;
  std::vector<std::string> notes_;
  Refusals refusals_;
  bool defers_refusals_ = false;
  bool is_understood_ = true;
};

// A command declares its entries, and returns this to be called once they are parsed. It throws an
// Error for the caller to report.
using CommandBody = std::function<void()>;

}  // namespace shoal
