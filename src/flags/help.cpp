#include "flags/help.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/nearest.h"
#include "base/split.h"

namespace shoal {
namespace {

constexpr size_t kHelpWidth = 100;
constexpr size_t kHelpColumn = 36;

using FlagGroup = std::pair<std::string_view, std::vector<const Flag*>>;

// Groups keep the order in which their titles first came.
void add_to_group(std::vector<FlagGroup>& groups, std::string_view title, const Flag& flag) {
  const auto found = std::ranges::find(groups, title, &FlagGroup::first);
  (found != groups.end() ? *found : groups.emplace_back(title, std::vector<const Flag*>()))
      .second.push_back(&flag);
}

std::string usage_of(const Flag& flag) {
  return fmt::format("--{}{}{}{}", flag.names[0], flag.value_name.empty() ? "" : " ",
                     flag.value_name, flag.takes_list() && !flag.value_name.empty() ? "..." : "");
}

// Empty for a switch, and for a field that starts with no value.
std::string default_of(const Flag& flag) {
  if (!flag.default_text.empty()) return std::string(flag.default_text);
  if (flag.type == FieldType::kBool || !flag.current) return {};
  return fmt::to_string(fmt::join(flag.current(), " "));
}

std::string help_entry(const Flag& flag) {
  std::vector<std::string> details;
  if (flag.choices.size() > 1) details.push_back(either(flag.choices));
  if (!flag.variable.empty()) details.push_back(fmt::format("or set {}", flag.variable));
  if (const std::string usual = default_of(flag); !usual.empty()) {
    details.push_back("default: " + usual);
  }
  // The bracket moves to the next line whole, unless it is too long for one.
  const std::string bracket = details.empty() ? "" : fmt::format("({})", fmt::join(details, "; "));
  std::vector<std::string_view> words = split(flag.help, ' ');
  const char separator = kHelpColumn + bracket.size() > kHelpWidth ? ' ' : '\n';
  std::ranges::copy(split(bracket, separator), std::back_inserter(words));

  std::string lines;
  std::string line = "  " + usage_of(flag);
  bool starts = true;
  for (const std::string_view word : words) {
    if (starts ? line.size() + 2 > kHelpColumn : line.size() + 1 + word.size() > kHelpWidth) {
      lines += line + "\n";
      line.clear();
    }
    line.resize(std::max(line.size() + 1, kHelpColumn), ' ');
    line += word;
    starts = false;
  }
  return lines + line + "\n";
}

std::string markdown_names(const Flag& flag) {
  std::vector<std::string> names;
  names.reserve(flag.names.size() + 1);
  for (const std::string_view name : flag.names) {
    names.push_back(fmt::format("`{}`", names.empty() ? usage_of(flag) : "--" + std::string(name)));
  }
  if (!flag.variable.empty()) names.push_back(fmt::format("`{}`", flag.variable));
  return fmt::to_string(fmt::join(names, ", "));
}

std::string markdown_row(const Flag& flag) {
  std::vector<std::string> quoted(flag.choices.size());
  for (size_t i = 0; i < quoted.size(); ++i) quoted[i] = fmt::format("`{}`", flag.choices[i]);
  const std::string names = markdown_names(flag);
  if (flag.treatment == Treatment::kNoEffect) {
    return fmt::format("| {} | no effect: {} |\n", names, flag.help);
  }
  if (flag.treatment == Treatment::kRefused) {
    return fmt::format("| {} | refused{}: {} |\n", names,
                       quoted.empty() ? "" : " unless " + either(quoted), flag.help);
  }
  std::string usual = default_of(flag);
  if (usual.empty()) usual = flag.type == FieldType::kBool ? "off" : "unset";
  return fmt::format("| {} | {} | {}{} |\n", names, usual, flag.help,
                     quoted.size() > 1 ? " (" + either(quoted) + ")" : "");
}

}  // namespace

bool asks_for_help(std::span<const std::string> words) {
  return std::ranges::any_of(
      words, [](const std::string& word) { return word == "--help" || word == "-h"; });
}

std::string flags_help(const FlagTable& flags) {
  std::vector<FlagGroup> sections;
  for (const Flag& flag : flags.entries()) {
    if (flag.treatment != Treatment::kHonoured || flag.names.empty()) continue;
    add_to_group(sections, flag.section, flag);
  }
  std::string text;
  for (const auto& [title, entries] : sections) {
    text += fmt::format("\n{}\n", title);
    for (const Flag* flag : entries) text += help_entry(*flag);
  }
  return text;
}

std::string flags_markdown(const FlagTable& flags, const FlagTable& shown_already) {
  std::vector<FlagGroup> sections;
  std::vector<FlagGroup> last_sections;
  for (const Flag& flag : flags.entries()) {
    const auto is_same = [&](const Flag& other) {
      return other.names == flag.names && other.variable == flag.variable;
    };
    if (!flag.is_listed || std::ranges::any_of(shown_already.entries(), is_same)) continue;
    if (flag.treatment == Treatment::kNoEffect) {
      add_to_group(last_sections, "No effect", flag);
    } else if (flag.treatment == Treatment::kRefused) {
      add_to_group(last_sections, "Refused", flag);
    } else if (flag.names.empty()) {
      add_to_group(last_sections, "Environment", flag);
    } else {
      add_to_group(sections, flag.section, flag);
    }
  }
  sections.insert(sections.end(), last_sections.begin(), last_sections.end());

  std::string page;
  for (const auto& [title, entries] : sections) {
    page += fmt::format("\n### {}\n\n{}\n", title,
                        entries[0]->treatment == Treatment::kHonoured
                            ? "| Name | Default | Meaning |\n|---|---|---|"
                            : "| Name | Reason |\n|---|---|");
    for (const Flag* flag : entries) page += markdown_row(*flag);
  }
  return page;
}

std::string flags_json(const FlagTable& flags) {
  constexpr std::array kValues{"none", "one", "one or more", "any"};
  constexpr std::array kTreatments{"honoured", "no effect", "refused"};
  auto list = nlohmann::ordered_json::array();
  for (const Flag& flag : flags.entries()) {
    if (flag.names.empty()) continue;
    auto& entry = list.emplace_back();
    entry["names"] = flag.names;
    entry["values"] = kValues.at(static_cast<size_t>(flag.arity));
    entry["treatment"] = kTreatments.at(static_cast<size_t>(flag.treatment));
    entry["choices"] = flag.choices;
    auto& refused = entry["refused_choices"] = nlohmann::ordered_json::array();
    for (const RefusedValue& value : flag.refused_values) refused.push_back(value.value);
  }
  return nlohmann::ordered_json{{"version", 1}, {"flags", list}}.dump(2) + "\n";
}

}  // namespace shoal
