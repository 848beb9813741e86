#pragma once

#include "server/dialects/common/left_out.h"
#include "server/dialects/common/tool_fields.h"

namespace shoal::api {

// A request's tools. A deferred one is declared where the conversation loads it, and not at the
// prompt's head, which would then change from turn to turn.
class MessageTools {
 public:
  MessageTools(const Field& tools, LeftOut& left_out);

  // Each gives any text that must tell the model. `tool` names a tool, or defines it.
  std::string load(const Field& tool, bool has_answers);
  std::string withdraw(const Field& tool);

  ToolUse use(const Service& service, const Field& choice) const;
  const std::set<std::string>& eager() const { return eager_; }  // Their input is not held back.

 private:
  Json add(const Field& tool);
  std::string known_name(const Field& reference) const;

  LeftOut& left_out_;
  ToolUse use_;
  std::map<std::string, Json> unseen_;  // The declarations of deferred tools.
  std::set<std::string> withdrawn_;
  std::set<std::string> hosted_;
  std::set<std::string> eager_;
};

}  // namespace shoal::api
