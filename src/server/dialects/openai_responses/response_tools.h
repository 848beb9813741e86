#pragma once

#include "server/dialects/common/left_out.h"
#include "server/dialects/common/tool_fields.h"

namespace shoal::api {

// The one argument of the function that stands for a custom tool.
inline constexpr const char* kCustomInput = "input";
inline constexpr const char* kToolSearch = "tool_search";

// The model sees every tool as a function, and a namespace as the start of its tools' names.
struct ClientTool {
  enum class Kind { kFunction, kCustom, kSearch };

  Kind kind = Kind::kFunction;
  std::string name;
  std::string in_namespace;
};
using ClientTools = std::map<std::string, ClientTool>;  // By the names that the model sees.

// The name that the model sees, of an item or a choice that has `name` and perhaps `namespace`.
std::string flat_name(const Field& named);

// A request's tools. Those that a search finds are declared in its result, and not at the prompt's
// head, which would then change from turn to turn.
class ResponseTools {
 public:
  ResponseTools(const Field& tools, LeftOut& left_out);

  // Gives any text that must tell the model of them.
  std::string load(const Field& tools, bool has_answers);

  ToolUse use(const Service& service, const Field& body) const;
  const ClientTools& names() const { return names_; }

 private:
  enum class Place { kRequest, kHead, kConversation };  // The last two may replace a tool.
  using Declare = std::function<void(const Field& tool, Json declaration)>;

  void add_all(const Field& tools, Place place, const Declare& declare);
  Json add(const Field& tool, const std::string& in_namespace, std::string description,
           Place place);
  bool allow(const Field& tool, ToolUse& use) const;

  LeftOut& left_out_;
  ToolUse use_;
  ClientTools names_;
  bool has_hosted_ = false;
};

}  // namespace shoal::api
