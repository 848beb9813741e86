#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/output/formats.h"
#include "text/output/scanner.h"
#include "text/output/tool_signature.h"
#include "text/output/trimmed_text.h"

namespace shoal {

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object, unless the model broke it or was cut off.
  bool complete = false;
};

// What follows the reasoning. Text and calls are only ever appended, and only the last call grows.
struct Answer {
  TrimmedText content;
  std::vector<ToolCall> calls;
};

class CallParser {
 public:
  virtual ~CallParser() = default;
  // Reads up to one marker or change of state. False if it needs more text.
  virtual bool step(Scanner& text, Answer& answer) = 0;
};

std::unique_ptr<CallParser> make_json_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools);
std::unique_ptr<CallParser> make_tagged_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools);
std::unique_ptr<CallParser> make_xtml_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools);

}  // namespace shoal
