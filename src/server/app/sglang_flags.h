#pragma once

#include "flags/flag_table.h"

namespace shoal {

// The flags of SGLang's server, from v0.4.4 to v1.0.1, that have no effect here or are refused.
void declare_sglang_flags(FlagTable& flags);

}  // namespace shoal
