#pragma once

// How a request passes from a prefill server's engine to a decode server's.

#include <string>
#include <vector>

#include "base/error.h"
#include "request/output.h"
#include "request/request.h"

namespace shoal {

// Both servers get the same request, and find each other's half by this.
struct Room {
  int64_t number = 0;
  int64_t choice = 0;  // Among the request's prompts and choices.

  auto operator<=>(const Room&) const = default;
};

struct BootstrapInfo {
  std::string host;  // The prefill server's.
  uint16_t port = 0;
  Room room;
};

// Some of a prompt's pages, in order. The window pages and the slot that decoding starts from come
// all at once, with the last of the full ones.
struct PageLists {
  std::vector<PageId> full;
  std::vector<PageId> window;
  std::vector<PageId> slots;  // At most one.
  int64_t cached = 0;         // The first so many full ones are filled already, and need not move.
};

struct KvTransferStatus {
  int64_t waiting = 0;  // For the decode server to have pages for them.
  int64_t moving = 0;
  int64_t failed_waiting = 0;  // These two are totals.
  int64_t failed_moving = 0;
  double last_seconds = 0;  // That the last request's pages were on their way.
  int64_t last_bytes = 0;
};

inline Finish failed(const Error& error) {
  Finish finish;
  finish.reason = Finish::Reason::kFailed;
  finish.text = error.one_line();
  finish.field = error.field();
  finish.lacked_room = error.kind() == ErrorKind::kUnavailable;
  return finish;
}

// The engine's side. Called on the KV transfer's thread. A request that has ended is ignored.
class KvTransferListener {
 public:
  virtual ~KvTransferListener() = default;
  // Prefill: the decode server has pages for it, so it may be computed.
  virtual void start(RequestId id) = 0;
  // All of its pages have arrived. `first` has its first token.
  virtual void hand_over(RequestId id, Output first) = 0;
  // It has failed or been aborted, on either server or between them.
  virtual void drop(RequestId id, const Finish& why) = 0;
  // Nothing writes to the pages that it pinned, or trusts what it reads from them, any more.
  virtual void give_back(RequestId id) = 0;
};

// Calls never block, and never call the host.
class KvTransfer {
 public:
  virtual ~KvTransfer() = default;
  virtual void open(RequestId id, const BootstrapInfo& bootstrap, const Request& request) = 0;
  // Its next pages, in attention group `group`: filled ones for prefill, or all of decode's.
  virtual void pin(RequestId id, int64_t group, PageLists pages) = 0;
  virtual void computed(RequestId /*id*/, const Output& /*first*/) {}  // Prefill only.
  // The request has ended, for this reason unless it was handed over.
  virtual void close(RequestId id, const Finish& why) = 0;
  virtual KvTransferStatus status() const = 0;
  // Blocks until the host will not be called again.
  virtual void stop() = 0;
};

}  // namespace shoal
