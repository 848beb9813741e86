#include "server/dialects/openai_responses/response_tools.h"

#include <algorithm>

#include "server/dialects/common/transcript.h"

namespace shoal::api {
namespace {

bool is_clients_search(const Field& tool) {
  return tool["type"].text() == kToolSearch && tool["execution"].text("") == "client";
}

std::string name_prefix(const std::string& in_namespace) {
  return in_namespace.empty() ? "" : in_namespace + ".";
}

Json custom_parameters() {
  const Json input{{"type", "string"}, {"description", "The tool's whole input, as plain text."}};
  return {{"type", "object"},
          {"properties", {{kCustomInput, input}}},
          {"required", Json::array({kCustomInput})}};
}

}  // namespace

std::string flat_name(const Field& named) {
  return name_prefix(named["namespace"].text("")) + named["name"].text();
}

ResponseTools::ResponseTools(const Field& tools, LeftOut& left_out) : left_out_(left_out) {
  // Without the client's search, nothing would ever load the deferred ones.
  const bool hides_deferred = std::ranges::any_of(tools.items(kMaxTools), is_clients_search);
  add_all(tools, Place::kRequest, [&](const Field& tool, Json declaration) {
    if (hides_deferred && tool["defer_loading"].flag(false)) return;
    use_.declarations.push_back(std::move(declaration));
  });
}

std::string ResponseTools::load(const Field& tools, bool has_answers) {
  const bool at_head = declares_at_head(use_, has_answers);
  std::string text;
  add_all(tools, at_head ? Place::kHead : Place::kConversation,
          [&](const Field& /*tool*/, Json declaration) {
            at_head ? use_.declarations.push_back(std::move(declaration))
                    : append_part(text, "\n", loaded_tool_text(declaration));
          });
  return text;
}

void ResponseTools::add_all(const Field& tools, Place place, const Declare& declare) {
  for (const Field& entry : tools.items(kMaxTools)) {
    const bool is_namespace = entry["type"].text() == "namespace";
    if (is_namespace) check_tool_name(entry["name"]);
    const std::string in_namespace = is_namespace ? entry["name"].text() : "";
    std::string introduction = is_namespace ? entry["description"].text("") : "";
    if (!introduction.empty())
      introduction = fmt::format("About the {}.* tools: {}", in_namespace, introduction);
    for (const Field& tool : is_namespace ? entry["tools"].items(kMaxTools) : std::vector{entry}) {
      Json declaration = add(tool, in_namespace, std::exchange(introduction, {}), place);
      if (!declaration.is_null()) declare(tool, std::move(declaration));
    }
  }
}

// Null if it is left out.
Json ResponseTools::add(const Field& tool, const std::string& in_namespace, std::string description,
                        Place place) {
  using enum ClientTool::Kind;
  const std::string type = tool["type"].text();
  if (type != "function" && type != "custom" && !is_clients_search(tool)) {
    check_hosted_tool(tool, R"({"type": "function", "name": ..., "parameters": ...})");
    left_out_.add(type);
    has_hosted_ = true;
    return nullptr;
  }
  if (tool[type])
    throw tool[type].error("is for /v1/chat/completions; put its fields in the tool itself");
  if (tool["input_schema"]) throw tool["input_schema"].error("must be named parameters");
  const ClientTool::Kind kind = type == "function" ? kFunction
                                : type == "custom" ? kCustom
                                                   : kSearch;
  append_part(description, "\n\n", tool["description"].text(""));
  if (const Field format = tool["format"];
      kind == kCustom && format["type"].text("text") == "grammar") {
    left_out_.add("custom.format");  // The model reads it, and nothing holds it to it.
    append_part(description, "\n\n",
                fmt::format("The input must match this {} grammar:\n{}", format["syntax"].text(),
                            format["definition"].text()));
  }
  const Json custom = custom_parameters();
  const ToolFields fields{kind == kSearch ? tool["type"] : tool["name"], std::move(description),
                          kind == kCustom ? Field(custom, tool.name()) : tool["parameters"],
                          tool["strict"].flag(false), name_prefix(in_namespace)};
  const std::string name = fields.name_prefix + fields.name.text();
  if (place != Place::kRequest) remove_tool(name, place == Place::kHead, use_);
  names_[name] = {kind, fields.name.text(), in_namespace};
  return add_tool(fields, use_);
}

// False for a hosted tool.
bool ResponseTools::allow(const Field& tool, ToolUse& use) const {
  const std::string type = tool["type"].text();
  if (type == kToolSearch && names_.contains(type)) {
    use.allowed.insert(type);
  } else if (type == "namespace") {
    for (const auto& [name, known] : names_) {
      if (known.in_namespace == tool["name"].text()) use.allowed.insert(name);
    }
  } else if (type == "function" || type == "custom") {
    allow_tool(tool["name"], flat_name(tool), use);
  } else {
    return false;
  }
  return true;
}

ToolUse ResponseTools::use(const Service& service, const Field& body) const {
  ToolUse use = use_;
  use.parallel = body["parallel_tool_calls"].flag(true);
  const Field choice = body["tool_choice"];
  bool may_call = true;
  if (!choice || choice.json().is_string()) {
    const std::string mode = choice.text("auto");
    if (mode != "auto" && mode != "none" && mode != "required") {
      throw choice.must_be(R"(auto, none, required or {"type": "function", "name": ...})");
    }
    may_call = mode != "none";
    use.required = mode == "required";
    if (use.required && use.tools.empty()) {
      throw has_hosted_ ? hosted_tool_forced(choice)
                        : choice.error("is \"required\", but there are no tools");
    }
  } else if (choice["type"].text() == "allowed_tools") {
    const std::string mode = choice["mode"].text("auto");
    if (mode != "auto" && mode != "required") throw choice["mode"].must_be("auto or required");
    if (!choice["tools"].is_set()) throw choice["tools"].must_be("a list of one or more tools");
    for (const Field& tool : choice["tools"].items(kMaxTools)) allow(tool, use);
    may_call = !use.allowed.empty();
    use.required = mode == "required";
    if (use.required && !may_call) throw hosted_tool_forced(choice);
  } else {
    if (!allow(choice, use)) throw hosted_tool_forced(choice);
    use.required = true;
    use.parallel = false;
  }
  return settled(service, std::move(use), may_call);
}

}  // namespace shoal::api
