#include "flags/flag_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.h"
#include "base/nearest.h"
#include "base/split.h"
#include "flags/config_file.h"

namespace shoal {
namespace {

void refuse_unless_harmless(const Flag& flag) {
  const std::vector<std::string_view>& harmless = flag.choices;
  if (flag.values.size() == 1 &&
      (flag.values.front().empty() || find_value(harmless, flag.values.front()))) {
    return;
  }
  // Values are shown only where some are allowed: others may be secrets.
  const bool shows = !harmless.empty() && !flag.values.empty();
  throw invalid(fmt::format("{}{} is refused: {}", flag.source,
                            shows ? " " + flag.values.front() : "", flag.help),
                harmless.empty() ? "drop the flag" : "drop the flag, or use " + either(harmless));
}

std::string shell_quoted(const std::string& word) {
  const bool plain = !word.empty() && std::ranges::all_of(word, [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+./:,=@").find(static_cast<char>(c)) != std::string_view::npos;
  });
  if (plain) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

}  // namespace

FlagTable::FlagTable(Environment environment) : environment_(std::move(environment)) {}

FlagTable::~FlagTable() = default;

FlagSection FlagTable::section(std::string_view title, Sharing sharing) {
  section_ = {title, sharing};
  return section_;
}

Flag& FlagTable::add(std::string_view spec, std::string_view help) {
  Flag& flag = entries_.emplace_back();
  flag.help = help;
  flag.section = section_.title;
  flag.sharing = section_.sharing;
  const size_t mark = spec.find_first_of("=+*&");
  for (const std::string_view name : split(spec.substr(0, mark), '|')) {
    if (std::isupper(static_cast<unsigned char>(name[0])) != 0) {
      flag.variable = name;
    } else {
      flag.names.push_back(name);
    }
  }
  if (mark == std::string_view::npos) return flag;
  flag.arity = spec[mark] == '='   ? Arity::kOne
               : spec[mark] == '+' ? Arity::kOneOrMore
                                   : Arity::kAny;
  flag.repeats_add_up = spec[mark] == '&';
  flag.value_name = spec.substr(mark + 1);
  return flag;
}

void FlagTable::config_file() {
  Flag& flag = text("config=FILE", keep<std::string>(),
                    "a YAML file of more flags, which the command line overrides");
  flag.shared(Sharing::kNone).not_repeated().is_config_file = true;
}

void FlagTable::ignore(std::string_view specs, std::string_view reason) {
  for (const std::string_view spec : split(specs, ' ')) {
    add(spec, reason).shared(Sharing::kNone).treatment = Treatment::kNoEffect;
  }
}

void FlagTable::refuse(std::string_view specs, std::string_view reason) {
  for (const std::string_view spec : split(specs, ' ')) {
    Flag& flag = add(spec, reason).shared(Sharing::kNone);
    flag.treatment = Treatment::kRefused;
    flag.choices = split(std::exchange(flag.value_name, {}), ',');
  }
}

void FlagTable::describe(std::string_view variable, std::string_view help) {
  add(variable, help).shared(Sharing::kNone);
}

void FlagTable::then(std::function<void()> step) { steps_.push_back(std::move(step)); }

void FlagTable::note(std::string line) { notes_.push_back(std::move(line)); }

void FlagTable::parse(std::span<const std::string> words, const FlagOwner& owner) {
  const KnownFlags known{entries_, owner};
  GivenFlags given = read_command_line(known, words, refusals_);
  const auto config = std::ranges::find_if(entries_, &Flag::is_config_file);
  if (config != entries_.end() && given.contains(&*config)) {
    refusals_.attempt(
        [&] { given.merge(read_config_file(given[&*config].front(), known, refusals_)); });
  }
  is_understood_ = refusals_.empty();
  for (Flag& flag : entries_) {
    if (given.contains(&flag)) {
      flag.source = fmt::format("--{}", flag.names[0]);
      flag.values = std::move(given[&flag]);
    } else if (!flag.variable.empty() && environment_) {
      read_variable(flag);
    }
  }
  for (Flag& flag : entries_) {
    if (flag.is_given()) apply(flag);
  }
  if (!defers_refusals_) refusals_.throw_if_any();

  Refusals conflicts;  // After a misread word, these may be its echoes.
  for (const auto& step : steps_) {
    if (!conflicts.attempt(step) && !defers_refusals_) break;
  }
  if (is_understood_) refusals_.add(conflicts);
  if (!defers_refusals_) refusals_.throw_if_any();
}

void FlagTable::apply(Flag& flag) {
  flag.was_refused = !refusals_.attempt([&] {
    if (flag.treatment == Treatment::kRefused) refuse_unless_harmless(flag);
    if (flag.store) flag.store(flag);
    if (flag.check) flag.check(flag.source);
  });
  if (flag.was_refused) {
    flag.source.clear();
    if (flag.treatment == Treatment::kHonoured && flag.choices.empty()) is_understood_ = false;
  } else if (flag.treatment == Treatment::kNoEffect) {
    note(fmt::format("{} has no effect: {}", flag.source, flag.help));
  }
}

void FlagTable::read_variable(Flag& flag) const {
  constexpr std::string_view kPrefix = "SGLANG_";
  const std::string name(flag.variable);
  const std::string older = name.starts_with(kPrefix) ? "SGL_" + name.substr(kPrefix.size()) : name;
  for (const std::string& spelling : {older, name}) {
    if (const auto value = environment_(spelling.c_str())) {
      flag.source = spelling;
      flag.values = {*value};
      return;
    }
  }
}

bool FlagTable::given(const void* field) const {
  SHOAL_CHECK(std::ranges::count(entries_, field, &Flag::field) > 0, "no entry sets this field");
  return std::ranges::any_of(
      entries_, [&](const Flag& flag) { return flag.field == field && flag.is_given(); });
}

bool FlagTable::refused(const void* field) const {
  return std::ranges::any_of(
      entries_, [&](const Flag& flag) { return flag.field == field && flag.was_refused; });
}

const Flag* FlagTable::first_given(const FlagSection& section) const {
  for (const Flag& flag : entries_) {
    if (flag.section == section.title && flag.is_given()) return &flag;
  }
  return nullptr;
}

std::string FlagTable::command_line(const FlagSection& left_out) const {
  std::vector<std::string> words;
  for (const Flag& flag : entries_) {
    if (!flag.is_given_as_flag() || !flag.is_repeated || flag.section == left_out.title) continue;
    words.push_back(flag.source);
    for (const std::string& value : flag.values) words.push_back(shell_quoted(value));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace shoal
