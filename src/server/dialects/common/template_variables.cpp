#include "server/dialects/common/template_variables.h"

#include <algorithm>

#include "base/ascii.h"
#include "server/generation/generation_request.h"

namespace shoal::api {
namespace {

// Null if the request names none.
Json read_effort(const Field& body, const Field& thinking) {
  constexpr std::array kEfforts{"none", "minimal", "low",   "medium",
                                "high", "xhigh",   "ultra", "max"};
  for (const Field& effort :
       {thinking["effort"], body["reasoning"]["effort"], body["reasoning"]["reasoning_effort"],
        body["reasoning_effort"], body["output_config"]["effort"]}) {
    if (!effort || effort.json().empty() || effort.json() == Json("")) continue;
    if (effort.json().is_number()) return effort.number(0, 1);
    std::string name = lower_case(effort.text());
    if (name == "off") return "none";
    if (std::ranges::count(kEfforts, name) > 0) return name;
    throw effort.must_be("none, minimal, low, medium, high, xhigh, ultra, max or a number");
  }
  return nullptr;
}

// What the request's own fields say, in SGLang's order of precedence.
std::optional<bool> read_thinking(const Field& body, const Field& thinking, const Json& effort) {
  if (const Field type = thinking["type"]) {
    if (type.text() == "enabled" || type.text() == "adaptive" || type.text() == "between_tools")
      return true;
    if (type.text() == "disabled") return false;
    throw type.must_be("enabled, adaptive or disabled");
  }
  if (!effort.is_null()) return effort != "none";
  for (const Field& enabled : {body["reasoning"]["enabled"], body["reasoning"]["enable"]}) {
    if (enabled) return enabled.flag(false);
  }
  if (thinking) return true;
  for (const char* name : kThinkingVariables) {
    if (body[name]) return body[name].flag(false);
  }
  return std::nullopt;
}

}  // namespace

Json read_template_variables(const Field& body) {
  const Field given = body["chat_template_kwargs"];
  for (const char* name : {"messages", "tools", "continue_final_message"}) {
    if (given[name].is_set())
      throw given[name].error("has no effect here; put it at the top level");
  }
  if (const Field source = given["chat_template"]) {
    throw source.error("is not supported; start the server with --chat-template");
  }
  Json variables = given.keys().empty() ? Json::object() : given.json();
  if (body["documents"].is_set()) variables.emplace("documents", Json(body["documents"].json()));

  const Json absent;
  const bool is_switch = body["thinking"] && body["thinking"].json().is_boolean();
  const Field settings = is_switch ? Field(absent) : body["thinking"];
  const Json effort = read_effort(body, settings);
  if (!effort.is_null()) variables.emplace("reasoning_effort", Json(effort));
  std::optional<bool> thinking = read_thinking(body, settings, effort);
  for (const char* name : kThinkingVariables) {
    if (given[name] && given[name].json().is_boolean()) thinking = given[name].flag(false);
  }
  for (const char* name : kThinkingVariables) {
    if (thinking && !given[name]) variables[name] = *thinking;
  }
  return variables;
}

}  // namespace shoal::api
