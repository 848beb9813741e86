#include "base/progress_bar.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

namespace shoal {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

ProgressBar::ProgressBar() : terminal_(isatty(STDERR_FILENO) != 0), drawn_(Clock::now()) {}

bool ProgressBar::is_due() const { return Clock::now() - drawn_ > (terminal_ ? 100ms : 10s); }

void ProgressBar::draw(int64_t done, int64_t total, std::string_view detail) {
  drawn_ = Clock::now();
  const int64_t percent = total > 0 ? std::clamp<int64_t>(done * 100 / total, 0, 100) : 100;
  const std::string line = fmt::format("{:3}%  {}", percent, detail);
  std::cerr << (terminal_ ? fmt::format("\r[{:<25}] {}\x1b[K", std::string(percent / 4, '='), line)
                          : line + "\n");
}

void ProgressBar::keep() const {
  if (terminal_) std::cerr << '\n';
}

void ProgressBar::erase() const {
  if (terminal_) std::cerr << "\r\x1b[K";
}

}  // namespace shoal
