#pragma once

#include "server/dialects/anthropic/message_tools.h"
#include "server/dialects/common/transcript.h"

namespace shoal::api {

// Reads `system` and `messages` into the messages of `chat`.
void read_message_blocks(const Service& service, const Field& body, MessageTools& tools,
                         LeftOut& left_out, Conversation& chat);

}  // namespace shoal::api
