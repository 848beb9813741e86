#pragma once

#include <cstdint>
#include <string>

namespace shoal {

// "512 B", "1.50 MiB", "79.6 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace shoal
