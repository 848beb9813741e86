#pragma once

#include <sys/types.h>

#include <functional>

#include "net/http/json_reply.h"

namespace shoal::bench {

using http::Json;

// One end of a pair of sockets that carries JSON values.
class Line {
 public:
  explicit Line(int socket) : socket_(socket) {}

  int socket() const { return socket_; }
  void send(const Json& value) const;
  Json receive() const;  // Throws an Error if the other process has ended.

 private:
  int socket_;
};

// A process that runs `work`, and ends with its parent. Start it before any thread.
class Child {
 public:
  explicit Child(const std::function<void(const Line&)>& work);

  pid_t pid() const { return pid_; }
  Json ask(const Json& question) const;

 private:
  pid_t pid_ = 0;
  Line line_{-1};
};

// For main(). Prints what `work` throws, and ends the process without waiting for its threads.
[[noreturn]] void run_and_exit(const std::function<void()>& work);

}  // namespace shoal::bench
