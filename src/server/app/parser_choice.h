#pragma once

#include "text/output/formats.h"
#include "text/template/chat_template.h"

namespace shoal {

// The parsers that `auto` stands for. A null one leaves that part in the content.
struct ParserChoice {
  const ToolFormat* tools = nullptr;
  const ReasoningFormat* reasoning = nullptr;
  // The template offers tools, but shows no known format of calls. `tools` is then the family's.
  bool calls_are_unknown = false;
  bool omits_tools = false;  // It shows calls, but not the tools that may be called.
};

// Goes by what the template writes for a sample conversation, and failing that by the family.
ParserChoice choose_parsers(const ChatTemplate& chat_template, std::string_view model_type);

}  // namespace shoal
