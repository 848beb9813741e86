#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "text/template/chat_template.h"
#include "text/template/jinja/value.h"

namespace shoal {

// Turns a conversation into a template's values. Their marks then tell, in the prompt, which bytes
// must stay text and which parts the template left out.
//
// All is literal but roles and the content and reasoning of system, developer and assistant
// messages, where a model's own markup belongs. With `is_all_literal`, only roles are not.
class PartMarker {
 public:
  PartMarker(bool allow_special_tokens, bool is_all_literal)
      : literal_(!allow_special_tokens), is_all_literal_(is_all_literal) {}

  jinja::Value messages(const nlohmann::ordered_json& list);
  // `message` is the one that declares them, if it is not the request.
  jinja::Value tools(const nlohmann::ordered_json& list, std::optional<size_t> message = {});
  jinja::Value documents(const nlohmann::ordered_json& list);
  jinja::Value literal(const nlohmann::ordered_json& json) const;

  std::vector<ChatPart> missing_from(const MarkedText& prompt) const;

 private:
  jinja::Value message(const nlohmann::ordered_json& json, size_t index);
  jinja::Value call(const nlohmann::ordered_json& json, size_t message, size_t index);
  Mark expect(ChatPart part, bool literal = true);

  bool literal_;
  bool is_all_literal_;
  std::vector<ChatPart> expected_;  // By a mark's source, less one.
};

}  // namespace shoal
