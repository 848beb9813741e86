#include "bench/process_pair.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

namespace shoal::bench {
namespace {

class SocketBootstrap final : public Bootstrap {
 public:
  SocketBootstrap(int64_t rank, int socket) : rank_(rank), socket_(socket) {}

  int64_t rank() const override { return rank_; }
  int64_t ranks() const override { return 2; }

  std::vector<std::string> all_gather(std::string mine) override {
    std::vector<std::string> all(2, std::string(size_t{1} << 16, 0));
    mine += '.';  // An empty packet would read as the end.
    const bool sent = send(socket_, mine.data(), mine.size(), MSG_NOSIGNAL) > 0;
    const ssize_t size = recv(socket_, all[1 - rank_].data(), all[1 - rank_].size(), 0);
    if (!sent || size <= 0) throw failure("the other process has ended");
    all[1 - rank_].resize(size - 1);
    all[rank_] = mine.substr(0, mine.size() - 1);
    return all;
  }

 private:
  int64_t rank_;
  int socket_;
};

}  // namespace

int run_in_two_processes(const std::function<void(Bootstrap&)>& rank) {
  std::array<int, 2> ends{};
  SHOAL_CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
  const pid_t child = fork();
  SHOAL_CHECK(child >= 0);
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);  // A collective would wait for ever.
  const int number = child == 0 ? 1 : 0;
  close(ends[1 - number]);
  try {
    SocketBootstrap bootstrap(number, ends[number]);
    rank(bootstrap);
    bootstrap.all_gather({});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
  if (child > 0) waitpid(child, nullptr, 0);
  return 0;
}

}  // namespace shoal::bench
