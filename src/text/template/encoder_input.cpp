#include "text/template/encoder_input.h"

#include <algorithm>

#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

namespace shoal {

using jinja::Value;

Value member(const Value& object, const char* key) {
  const Value* found = object.is(Value::Type::kDict) ? find_entry(object.entries(), key) : nullptr;
  return found != nullptr ? *found : nullptr;
}

jinja::Items items_of(const Value& list) {
  return list.has_items() ? list.items() : jinja::Items();
}

MarkedText python_json(const Value& value) { return to_json(value, {}); }

MarkedText text_of(const Value& value) {
  return value.is_string() ? value.text() : value.is_none() ? MarkedText() : python_json(value);
}

std::string role_of(const Value& message) { return text_of(member(message, "role")).str(); }

Value with_sorted_keys(const Value& value) {
  if (value.has_items()) {
    jinja::Items items = value.items();
    std::ranges::transform(items, items.begin(), with_sorted_keys);
    return Value(std::move(items));
  }
  if (!value.is(Value::Type::kDict)) return value;
  jinja::Entries entries = value.entries();
  for (auto& [key, item] : entries) item = with_sorted_keys(item);
  std::ranges::sort(entries, {},
                    [](auto& entry) { return std::string_view(entry.first.string()); });
  return Value(std::move(entries));
}

bool allows_any_object(const Value& schema) {
  return python_json(schema).str() == R"({"type": "object"})";
}

Error wrong_message(size_t index, const std::string& problem) {
  return invalid_field(fmt::format("messages[{}]", index), problem);
}

Error unknown_role(size_t index) {
  return wrong_message(
      index, "has a role that this model lacks; use system, developer, user, assistant or tool");
}

}  // namespace shoal
