#include "flags/config_file.h"

#include <yaml-cpp/yaml.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/split.h"

namespace shoal {
namespace {

constexpr int kMaxJsonValues = 100'000;  // Anchors can make a small file endless.
constexpr int kMaxJsonDepth = 32;

// A mapping is a JSON flag's value, written as YAML.
nlohmann::json to_json(const YAML::Node& node, int depth, int& values) {
  if (depth > kMaxJsonDepth || ++values > kMaxJsonValues) throw invalid("a value is too large");
  nlohmann::json json;
  if (node.IsMap()) {
    json = nlohmann::json::object();
    for (const auto& item : node)
      json[item.first.Scalar()] = to_json(item.second, depth + 1, values);
  } else if (node.IsSequence()) {
    json = nlohmann::json::array();
    for (const auto& item : node) json.push_back(to_json(item, depth + 1, values));
  } else if (node.IsScalar()) {
    json = node.Scalar();
    const bool quoted = node.Tag() == "!";
    if (bool truth = false; !quoted && YAML::convert<bool>::decode(node, truth)) json = truth;
    if (double number = 0; !quoted && YAML::convert<double>::decode(node, number)) json = number;
    if (int64_t whole = 0; !quoted && YAML::convert<int64_t>::decode(node, whole)) json = whole;
  }
  return json;
}

// Nothing for a switch that is off.
std::optional<FlagValues> values_of(const Flag& flag, const YAML::Node& node) {
  FlagValues values;
  if (flag.arity == Arity::kSwitch) {
    bool on = false;
    if (!YAML::convert<bool>::decode(node, on)) {
      throw invalid(fmt::format("{} is a switch", flag.names[0]), "give it true or false");
    }
    return on ? std::optional(values) : std::nullopt;
  }
  const auto text_of = [](const YAML::Node& value) {
    if (!value.IsMap()) return value.Scalar();
    int count = 0;
    return to_json(value, 0, count).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  };
  if (node.IsMap()) {
    values.push_back(text_of(node));
  } else if (node.IsScalar() && flag.arity == Arity::kOne) {
    values.push_back(node.Scalar());
  } else if (node.IsScalar()) {
    for (const std::string_view word : split(node.Scalar(), ' ')) values.emplace_back(word);
  } else if (flag.arity == Arity::kOne && node.size() > 1) {
    throw invalid(fmt::format("{} takes one value, not a list", flag.names[0]));
  } else {
    for (const auto& item : node) values.push_back(text_of(item));
  }
  return values.empty() ? std::nullopt : std::optional(values);
}

}  // namespace

GivenFlags read_config_file(const std::filesystem::path& file, const KnownFlags& flags,
                            Refusals& refusals) {
  const std::string remedy = "write one `flag: value` on each line, indented with spaces if at all";
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(read_file(file));
  } catch (const YAML::Exception& error) {
    throw invalid(fmt::format("{}, line {}: {}", file.string(), error.mark.line + 1, error.msg),
                  remedy);
  }
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.empty()) return {};
  if (documents.size() > 1 || !documents[0].IsMap()) {
    throw invalid(fmt::format("{} is not one YAML mapping", file.string()), remedy);
  }

  GivenFlags given;
  for (const auto& item : documents[0]) {
    try {
      const std::string& key = item.first.Scalar();
      const Flag& flag = find_flag(flags, key.substr(key.starts_with("--") ? 2 : 0));
      if (flag.is_config_file) throw invalid("a config file cannot name another");
      given.erase(&flag);
      const bool is_blank = !item.second.IsScalar() && item.second.size() == 0;
      if (is_blank && !flag.may_be_blank) {
        throw invalid(fmt::format("{} has no value", flag.names[0]),
                      "give one, or delete the line to serve without it");
      }
      if (item.second.IsNull() && flag.arity != Arity::kSwitch) continue;
      if (auto values = values_of(flag, item.second)) given[&flag] = std::move(*values);
    } catch (const Error& error) {
      refusals.add(invalid(
          fmt::format("{}, line {}: {}", file.string(), item.first.Mark().line + 1, error.what()),
          error.remedy()));
    }
  }
  return given;
}

}  // namespace shoal
