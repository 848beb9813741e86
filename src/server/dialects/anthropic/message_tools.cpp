#include "server/dialects/anthropic/message_tools.h"

#include <algorithm>

namespace shoal::api {
namespace {

// Any other is run by Anthropic, or has a schema that only its models know.
bool is_clients_tool(const Field& tool) { return tool["type"].text("custom") == "custom"; }

}  // namespace

MessageTools::MessageTools(const Field& tools, LeftOut& left_out) : left_out_(left_out) {
  const std::vector<Field> list = tools.items(kMaxTools);
  // With the search left out, nothing would ever load the deferred ones.
  const bool shows_all = std::ranges::any_of(list, [](const Field& tool) {
    return tool["type"].text("").starts_with("tool_search_tool");
  });
  for (const Field& tool : list) {
    Json declaration = add(tool);
    if (declaration.is_null()) continue;
    if (tool["defer_loading"].flag(false) && !shows_all) {
      unseen_[tool["name"].text()] = std::move(declaration);
    } else {
      use_.declarations.push_back(std::move(declaration));
    }
  }
}

// Null if it is left out.
Json MessageTools::add(const Field& tool) {
  if (tool["function"]) throw tool.error("is in OpenAI's form; give name and input_schema");
  if (!is_clients_tool(tool)) {
    check_hosted_tool(tool, R"({"type": "custom", "name": ..., "input_schema": ...})");
    left_out_.add(tool["type"].text());
    hosted_.insert(tool["name"].text(""));
    return nullptr;
  }
  if (!tool["input_schema"]) throw tool["input_schema"].error("is required");
  ToolFields fields{tool["name"],
                    tool["description"].text(""),
                    tool["input_schema"],
                    tool["strict"].flag(false),
                    {}};
  if (const Field examples = tool["input_examples"]; examples.is_set()) {
    fields.description += "\n\nExamples of input: " + to_text(examples.json());
  }
  if (tool["eager_input_streaming"].flag(false)) eager_.insert(tool["name"].text());
  return add_tool(fields, use_);
}

std::string MessageTools::known_name(const Field& reference) const {
  const Field name = reference[reference["tool_name"] ? "tool_name" : "name"];
  if (!has_tool(use_, name.text()) && !hosted_.contains(name.text())) {
    throw name.must_be("the name of one of the tools");
  }
  return name.text();
}

std::string MessageTools::load(const Field& tool, bool has_answers) {
  const bool at_head = declares_at_head(use_, has_answers);
  const auto declare = [&](Json declaration) -> std::string {
    if (!at_head) return loaded_tool_text(declaration);
    use_.declarations.push_back(std::move(declaration));
    return "";
  };
  const std::string type = tool["type"].text();
  if (type == "tool_definition") {
    const std::string name = tool["definition"]["name"].text("");
    remove_tool(name, at_head, use_);
    unseen_.erase(name);
    withdrawn_.erase(name);
    Json declaration = add(tool["definition"]);
    return declaration.is_null() ? "" : declare(std::move(declaration));
  }
  if (type != "tool_reference") {
    left_out_.add(type);
    return "";
  }
  const std::string name = known_name(tool);
  if (hosted_.contains(name)) return "";
  withdrawn_.erase(name);
  const auto deferred = unseen_.extract(name);
  return deferred ? declare(std::move(deferred.mapped()))
                  : fmt::format("The tool {} is available.", name);
}

std::string MessageTools::withdraw(const Field& tool) {
  if (tool["type"].text() != "tool_reference") {
    left_out_.add(tool["type"].text());
    return "";
  }
  return fmt::format("The tool {} is no longer available.",
                     *withdrawn_.insert(known_name(tool)).first);
}

ToolUse MessageTools::use(const Service& service, const Field& choice) const {
  ToolUse use = use_;
  std::erase_if(use.tools, [&](const Tool& tool) { return withdrawn_.contains(tool.name); });
  const std::string type = choice ? choice["type"].text() : "auto";
  use.parallel = !choice["disable_parallel_tool_use"].flag(false);
  use.required = type == "any" || type == "tool";
  if (!use.required && type != "auto" && type != "none") {
    throw choice["type"].must_be("auto, any, tool or none");
  }
  if (type == "tool") {
    const std::string name = choice["name"].text();
    if (hosted_.contains(name)) throw hosted_tool_forced(choice);
    allow_tool(choice["name"], name, use);
    use.parallel = false;
    if (unseen_.contains(name)) use.declarations.push_back(unseen_.at(name));
  }
  if (use.required && use.tools.empty()) {
    throw hosted_.empty() ? choice.error("is \"any\", but there are no tools")
                          : hosted_tool_forced(choice);
  }
  return settled(service, std::move(use), type != "none");
}

}  // namespace shoal::api
