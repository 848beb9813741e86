#pragma once

// What a built-in prompt encoder is given, and how it reads that.

#include "base/error.h"
#include "text/template/jinja/value.h"

namespace shoal {

// An encoder throws invalid_field for a conversation that its format cannot hold.
struct EncoderInput {
  const jinja::Variables& variables;  // A template's.
  bool continues = false;             // The prompt ends inside the last message.
  bool requires_call = false;
  jinja::Value response_schema;  // That the reply must keep to, or None.
};

// None if there is none.
jinja::Value member(const jinja::Value& object, const char* key);
jinja::Items items_of(const jinja::Value& list);
MarkedText python_json(const jinja::Value& value);
MarkedText text_of(const jinja::Value& value);
std::string role_of(const jinja::Value& message);
jinja::Value with_sorted_keys(const jinja::Value& value);
bool allows_any_object(const jinja::Value& schema);

Error wrong_message(size_t index, const std::string& problem);
Error unknown_role(size_t index);

}  // namespace shoal
