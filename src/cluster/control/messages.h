#pragma once

// What the leader and its members tell each other. A member is a node's supervisor or a rank.

#include <map>
#include <variant>

#include "base/error.h"
#include "runtime/step/step.h"

namespace shoal::cluster {

// Settings that must be the same everywhere, by the names that users know.
using SharedSettings = std::map<std::string, std::string>;

// "--tp-size is 8 here and 4 on node 0", for each fact that differs. Empty if none does.
std::string differences(const SharedSettings& here, const SharedSettings& there,
                        std::string_view there_name);

// A member's first message. Its form never changes, so that any two versions can name each other.
struct Hello {
  bool is_rank = false;
  int64_t number = 0;  // Of the node, or of the rank among all replicas.
  std::string host;
  SharedSettings settings;
};

struct Welcome {
  uint16_t http_port = 0;
};

// Every node has come, so each may start its ranks.
struct Assembled {};

// From a rank, what it is doing. To a node, what the whole server is doing.
struct Phase {
  std::string doing;
};

inline constexpr const char* kServing = "serving";

// One rank's part of an all-gather over ranks `first` to `first + count - 1`.
struct Gather {
  int64_t first = 0;
  int64_t count = 0;
  std::string bytes;
  int64_t epoch = 0;  // If not 0, of the Regroup that it serves. Only that one's ranks take part.
  bool is_kept = false;  // The leader keeps the result, for ranks that start again.
  int64_t stride = 1;    // Of the `count` ranks from `first`, those this far apart take part.
};

struct Gathered {
  std::vector<std::string> parts;
};

// The answer to a rank's Hello.
struct Admitted {
  bool is_late = false;        // The server is serving, and this rank takes a lost one's place.
  std::vector<Gathered> kept;  // If so, what the ranks agreed on when it started, in order.
  std::string weights;         // And which it serves, if they have been updated.
};

struct Ready {
  std::string report;
};

// The masks of the oldest step that still lacks them.
struct Masks {
  std::vector<MaskWord> words;
};

// Work for a rank that runs beside its steps. The answer is a RankCall with the same number.
struct RankCall {
  int64_t number = 0;
  std::string bytes;
  bool after_steps = false;  // Or else once the steps that came before it have ended.
};

// How near a report is likely to be to the first cause. Nearer ones win.
enum class Evidence : uint8_t { kOwnError, kExitStatus, kLostNode, kLostRank, kLostPeer };

struct Fault {
  Evidence evidence = Evidence::kOwnError;
  std::optional<int64_t> rank;  // Unset: the sender itself.
  ErrorKind kind = ErrorKind::kFailed;
  std::string cause;
};

// A node or a rank was asked to stop, so the whole server should.
struct Leaving {
  bool at_once = false;  // Without finishing its requests.
};

struct Stop {
  ErrorKind kind = ErrorKind::kFailed;
  std::optional<std::string> first_cause;  // Unset for an orderly stop.
};

// To a node: end those of these ranks that are its own, and start them again after the delay.
struct Restart {
  int64_t first = 0;
  int64_t count = 0;
  double delay_seconds = 0;
};

// A replica's ranks change in two orders. Each has a new epoch, and is answered by an Obeyed.

// Run the steps that have come, and no more.
struct Halt {
  int64_t epoch = 0;
  bool aborts = false;  // They wait for a lost rank, so give them up.
};

// Load the experts that are new, and connect to each other.
struct Regroup {
  int64_t epoch = 0;
  std::vector<int64_t> ranks;
  std::vector<std::vector<int32_t>> placements;  // [layers][their slots]
};

struct Obeyed {
  int64_t epoch = 0;
  std::vector<std::vector<int32_t>> experts;  // For a Halt: [layers][own slots], or -1 if unsure.
};

// From the leader, a question. From a rank, how long it has waited for others since it connected.
struct Waited {
  double seconds = 0;
};

// From a rank that does not answer for its group's steps.
struct DiskReports {
  std::vector<DiskReport> reports;
};

// In a StepPlan, a row without a request has the one last sent for its request index.
using Message = std::variant<Hello, Stop, Welcome, Assembled, Phase, Gather, Gathered, Ready, Fault,
                             Leaving, StepPlan, Masks, StepResult, RankCall, Admitted, Restart,
                             Halt, Regroup, Obeyed, Waited, DiskReports>;

std::string encode_message(const Message& message);
// Throws an Error for bytes that are no message.
Message decode_message(std::string_view bytes);

}  // namespace shoal::cluster
