#pragma once

#include "flags/flag_table.h"
#include "server/service/reply_options.h"

namespace shoal {

void declare_reply_flags(FlagTable& flags, api::ReplyOptions& replies);

}  // namespace shoal
