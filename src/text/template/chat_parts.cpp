#include "text/template/chat_parts.h"

#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

using Json = nlohmann::ordered_json;
using jinja::Value;
using enum ChatPart::Kind;

// Templates drop white space, and an assistant's earlier reasoning, on purpose.
bool says_something(const Json& content, bool from_assistant) {
  if (!content.is_string()) return !content.empty();
  constexpr std::string_view kReasoningEnd = "</think>";
  std::string_view text = content.get_ref<const std::string&>();
  require_utf8(text, "a string");
  if (const size_t end = text.rfind(kReasoningEnd); from_assistant && end != std::string::npos) {
    text.remove_prefix(end + kReasoningEnd.size());
  }
  return !strip_left(text, is_python_space).empty();
}

// Each of these leaves JSON of another shape to the template, marked with `otherwise`.

template <typename Convert>
Value each_item(const Json& list, std::optional<Mark> otherwise, const Convert& convert) {
  if (!list.is_array()) return Value::from_json(list, otherwise);
  jinja::Items items;
  for (const Json& item : list) items.push_back(convert(item, items.size()));
  return Value(std::move(items));
}

template <typename Convert>
Value each_member(const Json& object, Mark otherwise, const Convert& convert) {
  if (!object.is_object()) return Value::from_json(object, otherwise);
  jinja::Entries entries;
  for (const auto& [key, member] : object.items()) {
    entries.emplace_back(Value::from_json(key, Mark{0, otherwise.literal}), convert(key, member));
  }
  return Value(std::move(entries));
}

}  // namespace

Mark PartMarker::expect(ChatPart part, bool literal) {
  expected_.push_back(part);
  return {static_cast<uint32_t>(expected_.size()), literal && literal_};
}

Value PartMarker::literal(const Json& json) const {
  return Value::from_json(json, Mark{0, literal_});
}

Value PartMarker::messages(const Json& list) {
  return each_item(list, {}, std::bind_front(&PartMarker::message, this));
}

Value PartMarker::tools(const Json& list, std::optional<size_t> message) {
  return each_item(list, Mark{0, literal_}, [&](const Json& tool, size_t index) {
    return Value::from_json(tool, expect({kTool, message, index}));
  });
}

Value PartMarker::documents(const Json& list) {
  return each_item(list, Mark{0, literal_}, [&](const Json& document, size_t index) {
    return Value::from_json(document, expect({kDocument, {}, index}));
  });
}

Value PartMarker::message(const Json& json, size_t index) {
  const Json role = json.contains("role") ? json["role"] : Json();
  const bool has_markup =
      !is_all_literal_ && (role == "system" || role == "developer" || role == "assistant");
  return each_member(json, {0, literal_}, [&](const std::string& key, const Json& member) {
    if (key == "content" && says_something(member, role == "assistant")) {
      return Value::from_json(member, expect({kContent, index}, !has_markup));
    }
    if (key == "role" || (has_markup && (key == "content" || key == "reasoning_content"))) {
      return Value::from_json(member);
    }
    if (key == "tool_call_id") return Value::from_json(member, expect({kResultId, index}));
    if (key == "tools") return tools(member, index);
    if (key != "tool_calls") return literal(member);
    return each_item(member, Mark{0, literal_},
                     [&](const Json& item, size_t number) { return call(item, index, number); });
  });
}

// Some templates name a call by its id alone.
Value PartMarker::call(const Json& json, size_t message, size_t index) {
  const Mark name = expect({kCall, message, index});
  const auto in_function = [&](const std::string& key, const Json& member) {
    if (key != "arguments") return Value::from_json(member, name);
    const bool has_any =
        member.is_object() ? !member.empty() : member.is_string() && member != "{}";
    return has_any ? Value::from_json(member, expect({kArguments, message, index}))
                   : literal(member);
  };
  return each_member(json, name, [&](const std::string& key, const Json& member) {
    if (key == "function") return each_member(member, name, in_function);
    return key == "id" ? Value::from_json(member, name) : literal(member);
  });
}

std::vector<ChatPart> PartMarker::missing_from(const MarkedText& prompt) const {
  std::vector<bool> shown(expected_.size() + 1);
  for (const MarkedText::Run& run : prompt.runs()) shown[run.mark.source] = true;
  std::vector<ChatPart> missing;
  for (size_t i = 0; i < expected_.size(); ++i) {
    if (!shown[i + 1]) missing.push_back(expected_[i]);
  }
  return missing;
}

}  // namespace shoal
