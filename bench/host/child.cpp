#include "bench/host/child.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace shoal::bench {

void Line::send(const Json& value) const {
  const std::string text = http::to_text(value);
  SHOAL_CHECK(::send(socket_, text.data(), text.size(), MSG_NOSIGNAL) > 0);
}

Json Line::receive() const {
  std::array<char, 4096> text{};
  const ssize_t size = recv(socket_, text.data(), text.size(), 0);
  if (size <= 0) throw failure("another of the benchmark's processes has ended");
  return Json::parse(text.begin(), text.begin() + size);
}

Child::Child(const std::function<void(const Line&)>& work) {
  std::array<int, 2> ends{};
  SHOAL_CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
  pid_ = fork();
  SHOAL_CHECK(pid_ >= 0);
  close(ends[pid_ == 0 ? 0 : 1]);
  line_ = Line(ends[pid_ == 0 ? 1 : 0]);
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work(line_);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
  }
  _exit(1);
}

Json Child::ask(const Json& question) const {
  line_.send(question);
  return line_.receive();
}

void run_and_exit(const std::function<void()>& work) {
  int status = 0;
  try {
    work();
  } catch (const std::exception& error) {
    const auto* own = dynamic_cast<const Error*>(&error);
    std::fprintf(stderr, "error: %s\n", own != nullptr ? own->one_line().c_str() : error.what());
    status = 1;
  }
  std::fflush(stdout);
  _exit(status);
}

}  // namespace shoal::bench
