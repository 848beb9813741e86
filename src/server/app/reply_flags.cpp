#include "server/app/reply_flags.h"

#include "text/grammar/json_whitespace.h"

namespace shoal {

void declare_reply_flags(FlagTable& flags, api::ReplyOptions& replies) {
  struct Asked {
    std::string tools;
    std::string reasoning;
  };
  auto& asked = flags.keep<Asked>();
  flags.section("Chat and structured output", Sharing::kNodes);
  flags.choice("tool-call-parser=NAME", asked.tools, tool_format_names(),
               "the format in which the model writes tool calls");
  flags.choice("reasoning-parser=NAME", asked.reasoning, reasoning_format_names(),
               "the format in which the model marks its reasoning");
  flags
      .sets(
          "allow-special-tokens", replies.special_tokens_in_messages,
          "read special tokens in users' and tools' messages, where they are otherwise plain text")
      .shared(Sharing::kNone);
  flags.sets("constrained-json-disable-any-whitespace", replies.compact_json,
             "write JSON for a schema on one line");
  flags.text("constrained-json-whitespace-pattern=REGEX", replies.json_whitespace,
             "the white space that JSON for a schema may have between its tokens");
  flags.then([&] {
    replies.tool_format = find_tool_format(asked.tools);
    replies.reasoning_format = find_reasoning_format(asked.reasoning);
    json_blanks(replies.compact_json, replies.json_whitespace);  // Refuses before weights are read.
  });
}

}  // namespace shoal
