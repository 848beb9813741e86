#pragma once

// What the prompts of DeepSeek-V3.2 and V4 share: how they read messages, and write calls in DSML.

#include "base/error.h"
#include "text/template/jinja/value.h"

namespace shoal::dsml {

inline constexpr std::string_view kBegin = "<｜begin▁of▁sentence｜>";
inline constexpr std::string_view kEnd = "<｜end▁of▁sentence｜>";
inline constexpr std::string_view kUser = "<｜User｜>";
inline constexpr std::string_view kAssistant = "<｜Assistant｜>";

// None if there is none.
jinja::Value member(const jinja::Value& object, const char* key);
jinja::Items items_of(const jinja::Value& list);
MarkedText python_json(const jinja::Value& value);
MarkedText text_of(const jinja::Value& value);
std::string role_of(const jinja::Value& message);
bool asks_for_thinking(const jinja::Variables& variables);

Error wrong_message(size_t index, const std::string& problem);
Error unknown_role(size_t index);
// Results are matched to calls by position, so a turn needs one for each call, or none.
void check_results(const jinja::Items& messages);

MarkedText schema_section(const jinja::Value& schema);
// A line for each member of an object.
MarkedText parameters(const jinja::Value& arguments);
// Nothing if there are no calls. `body` writes the lines for a call's arguments.
MarkedText call_block(const jinja::Items& calls, std::string_view block_name,
                      MarkedText (*body)(const jinja::Value& arguments));

}  // namespace shoal::dsml
