#pragma once

#include <string>
#include <string_view>

namespace shoal {

// What the JSON library says is wrong, less its error code and any raw bytes that it quotes.
inline std::string json_error_reason(std::string_view what) {
  what.remove_prefix(what.find("] ") + 2);
  return std::string(what.substr(0, what.find("; last read")));
}

}  // namespace shoal
