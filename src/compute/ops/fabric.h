#pragma once

// What a transport gives some ranks: a stage's, or two in neighbouring stages. Every rank makes the
// same calls in the same order, queued with its device's ops. A lost peer or a stalled call is the
// cluster's to notice, and to end with abort(). Only a Window's waits have a deadline of their own.

#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "compute/ops/device.h"

namespace shoal {

// The transport lost a peer. It is an effect more often than a cause.
struct PeerLost : Error {
  explicit PeerLost(const std::string& cause, std::string remedy = {})
      : Error(ErrorKind::kFailed, cause, std::move(remedy)) {}
};

inline PeerLost exchange_aborted() {
  return PeerLost("the exchange with the other ranks was aborted");
}

// How a replica's ranks find each other before they have a Fabric.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;
  virtual int64_t rank() const = 0;
  virtual int64_t ranks() const = 0;
  // Blocks until every rank has called it, and gives their bytes in rank order.
  virtual std::vector<std::string> all_gather(std::string mine) = 0;
};

// Bytes that go to one rank, or come from it.
struct Parcel {
  int64_t offset = 0;
  int64_t bytes = 0;
};

// One for each rank, end to end.
inline std::vector<Parcel> equal_parcels(int64_t ranks, int64_t bytes) {
  std::vector<Parcel> parcels(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) parcels[rank] = {rank * bytes, bytes};
  return parcels;
}

class Window;  // See expert_link.h.

enum class Team { kAttentionGroup, kReplica };

// A device's fabrics are aborted together. Destroy the graphs that captured their calls first, and
// then their links and windows. After abort() none of that waits for a peer, and once all are
// destroyed the device can connect again.
class Fabric {
 public:
  virtual ~Fabric() = default;

  virtual std::string description() const = 0;
  virtual bool can_be_captured() const = 0;

  // Any thread may call these two.
  // Soon ends every wait for a peer, running, queued or to come. The call that waited throws
  // PeerLost. On a GPU, queued work runs on with garbage, and fences and graphs throw in its place
  // for as long as this fabric exists. Call it also after a PeerLost that came by itself.
  virtual void abort() = 0;
  // The time so far in calls that wait for peers. docs/layouts.md says what a GPU leaves out.
  virtual double seconds_waited() const = 0;

  // Both lists have a parcel for each rank, this one included.
  virtual void all_to_all(const std::byte* from, std::span<const Parcel> sent, std::byte* to,
                          std::span<const Parcel> received) = 0;
  // Sums dense rows in place, in an order of the library's choosing. False, with nothing done, if
  // the library has no sum that leaves the same bits on every rank.
  virtual bool all_reduce(Team /*team*/, const Activations<2>& /*values*/) { return false; }
  // Makes `calls`, which use only this fabric and ExchangeOps, after the device's ops so far and
  // beside later ones. Ops queued after a call of the result come after them. At most two may be
  // unawaited.
  virtual std::function<void()> aside(const std::function<void()>& calls) {
    calls();
    return [] {};
  }
  // Null where reading the counts costs the host nothing. Throws an Error that names what is
  // missing if these machines allow no window.
  virtual std::unique_ptr<Window> open_window(int64_t bytes);
};

// Makes `calls`, aside if they overlap other work, and gives the wait for them.
inline std::function<void()> start_on(Fabric& fabric, bool overlaps,
                                      const std::function<void()>& calls) {
  if (overlaps) return fabric.aside(calls);
  calls();
  return [] {};
}

}  // namespace shoal
