#include "hub/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "base/units.h"

namespace shoal {

using namespace std::chrono_literals;

Progress::Progress(std::string label, int64_t total_bytes, bool visible)
    : label_(std::move(label)),
      total_bytes_(total_bytes),
      visible_(visible),
      terminal_(isatty(STDERR_FILENO) != 0) {
  if (visible_)
    std::cerr << fmt::format("downloading {} ({})\n", label_, format_bytes(total_bytes_));
  drawn_ = started_;
}

Progress::~Progress() {  // NOLINT(bugprone-exception-escape): only a failed allocation throws.
  draw(true);
}

void Progress::add_received(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  received_bytes_ += bytes;
  if (Clock::now() - drawn_ > (terminal_ ? 100ms : 10s)) draw(false);
}

void Progress::add_present(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  present_bytes_ += bytes;
}

void Progress::draw(bool last) {
  if (!visible_) return;
  drawn_ = Clock::now();
  const int64_t done = received_bytes_ + present_bytes_;
  const int64_t percent =
      total_bytes_ > 0 ? std::clamp<int64_t>(done * 100 / total_bytes_, 0, 100) : 100;
  const int64_t milliseconds = std::max<int64_t>((drawn_ - started_) / 1ms, 1);
  const std::string line =
      fmt::format("{:3}%  {} of {}, {}/s", percent, format_bytes(done), format_bytes(total_bytes_),
                  format_bytes(received_bytes_ * 1000 / milliseconds));
  std::cerr << (terminal_ ? fmt::format("\r[{:<25}] {}\x1b[K{}", std::string(percent / 4, '='),
                                        line, last ? "\n" : "")
                          : line + "\n");
}

}  // namespace shoal
