#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace shoal {

// Shows progress on stderr: one line redrawn on a terminal, and occasional lines elsewhere.
class ProgressBar {
 public:
  ProgressBar();

  // Whether the last drawing is old enough for another.
  bool is_due() const;
  void draw(int64_t done, int64_t total, std::string_view detail);
  void keep() const;   // Ends the line on a terminal.
  void erase() const;  // Or clears it.

 private:
  bool terminal_;
  std::chrono::steady_clock::time_point drawn_;
};

}  // namespace shoal
