#pragma once

#include <string>

namespace shoal {

// The digest's 32 bytes.
std::string sha256(std::string_view bytes);

}  // namespace shoal
