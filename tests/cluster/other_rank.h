#pragma once

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "cluster/control/wire.h"
#include "cluster/transfer/kv_port.h"

namespace shoal::transfer {

inline constexpr int kPages = 16;

inline Pool sample_pool() {
  Pool pool{.layers = 32,
            .pages = kPages + 1,
            .entries = 64,
            .entry_bytes = 1152,
            .parts = {{.bytes = 1152}}};
  while (std::ssize(pool.arrays) < pool.layers) pool.arrays.push_back(std::ssize(pool.arrays));
  return pool;
}

// Of all pages but the reserved one, each into its own place.
inline std::future<std::string> pull_all(KvPort& port, const RemotePools& source) {
  Pull pull = plan_pull(port.remote_pools(), {&source, 1}, 0);
  for (int page = 1; page <= kPages; ++page) pull.from_pages.push_back(static_cast<PageId>(page));
  pull.into_pages = pull.from_pages;
  auto problem = std::make_shared<std::promise<std::string>>();
  port.pull(pull, [problem](std::string text) { problem->set_value(std::move(text)); });
  return problem->get_future();
}

// A Rank in a process of its own. It must be made before this process has a port.
template <class Rank>
class OtherRank {
 public:
  explicit OtherRank(char value) {
    socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets_.data());
    process_ = fork();
    if (process_ != 0) return;
    alarm(120);
    char go = 0;
    recv(sockets_[1], &go, 1, 0);
    const Rank rank(value);
    const std::string remote_pools = wire::encode(rank.port->remote_pools());
    send(sockets_[1], remote_pools.data(), remote_pools.size(), 0);
    pause();
    _exit(1);
  }
  OtherRank(const OtherRank&) = delete;
  ~OtherRank() {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
    for (const int socket : sockets_) close(socket);
  }

  RemotePools start() const {
    send(sockets_[0], "!", 1, 0);
    std::string bytes(1 << 16, 0);
    bytes.resize(recv(sockets_[0], bytes.data(), bytes.size(), 0));
    return wire::decode<RemotePools>(bytes);
  }

 private:
  std::array<int, 2> sockets_{};
  pid_t process_ = 0;
};

}  // namespace shoal::transfer
