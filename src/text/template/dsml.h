#pragma once

// What the prompts of DeepSeek-V3.2, V4 and V4.1 share: their turns, and calls in DSML.

#include <functional>

#include "text/template/encoder_input.h"

namespace shoal::dsml {

inline constexpr std::string_view kBegin = "<｜begin▁of▁sentence｜>";
inline constexpr std::string_view kEnd = "<｜end▁of▁sentence｜>";
inline constexpr std::string_view kUser = "<｜User｜>";
inline constexpr std::string_view kAssistant = "<｜Assistant｜>";

bool asks_for_thinking(const jinja::Variables& variables);

// Results are matched to calls by position, so a turn needs one for each call, or none.
void check_results(const jinja::Items& messages);

MarkedText schema_section(const jinja::Value& schema);

// A version's tags.
struct Tags {
  std::string_view block;
  std::string_view lead;  // Before each name.
};

// A line for each member of an object.
MarkedText parameters(const jinja::Value& arguments, const Tags& tags);
// Nothing if there are no calls. `body` writes the lines for a call's arguments.
MarkedText call_block(const jinja::Items& calls, const Tags& tags,
                      const std::function<MarkedText(const jinja::Value& arguments)>& body);

}  // namespace shoal::dsml
