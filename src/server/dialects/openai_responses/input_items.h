#pragma once

#include "server/dialects/common/transcript.h"
#include "server/dialects/openai_responses/response_tools.h"

namespace shoal::api {

// Reads input items, which may be an earlier response's output, into the messages of a chat.
class ItemReader {
 public:
  ItemReader(const Service& service, Conversation& chat, ResponseTools& tools, LeftOut& left_out)
      : transcript_(service, chat), tools_(tools), left_out_(left_out) {}

  void read_instructions(const Field& text) { transcript_.instruction(text, text.text("")); }
  void read(const Field& input);  // A user's text, or a list of items. It may be absent.

 private:
  void read_item(const Field& item);
  void read_message(const Field& item);
  void read_reasoning(const Field& item);
  std::string output_of(const Field& item);

  Transcript transcript_;
  ResponseTools& tools_;
  LeftOut& left_out_;
};

}  // namespace shoal::api
