#pragma once

#include <thread>

#include "base/channel.h"
#include "runtime/engine/engine_request.h"
#include "runtime/engine/fair_workers.h"
#include "runtime/engine/output_stage.h"

namespace shoal {

class OutputThread;

// One request's way to its sink. It stays the same if the request moves to another group.
struct Delivery {
  RequestId id{};
  std::string name;
  std::shared_ptr<const AdapterLease> adapter;
  OutputThread* thread = nullptr;
  std::optional<OutputStage> stage;  // If it has text.
  FairWorkers::QueuePtr queue;       // For the Outputs that may be slow to process.
  std::atomic<int64_t> queued = 0;

  // Under the engine's lock:
  int64_t group = 0;
  bool awaits_peer = false;  // On a prefill server, until the decode server has pages for it.
  // Under its group's lock, or the engine's while it is in none:
  Output totals;                                  // It has no tokens.
  std::optional<std::string> new_weight_version;  // For its next Output.

  std::mutex mutex;
  std::function<void(Output)> sink;  // Empty once the request has ended.

  // Any thread may call it. The sink is not called again once it returns.
  void silence();
};

struct PostedOutput {
  enum class Kind {
    kDrawn,
    kReplayed,  // It has its text already.
    kCutShort,  // It ends the request at once, ahead of any Outputs that are queued.
  };

  std::shared_ptr<Delivery> delivery;
  Output output;
  Kind kind = Kind::kDrawn;
};

// Turns one group's tokens into text and hands them to their sinks, with no scheduler locked. Work
// whose cost a client chooses goes on to `slow_workers`, which requests share equally.
class OutputThread {
 public:
  // Called on its thread, or on a slow worker's.
  struct Events {
    // The text has ended a request that is still running. The sink has yet to hear of it.
    std::function<void(RequestId, const Finish&)> stopped;
    std::function<void(RequestId)> delivered;  // The sink has had the last Output.
  };

  OutputThread(int64_t group, FairWorkers& slow_workers, Events events);
  // It must be called before the end. What has not been delivered is dropped.
  void stop() {
    inbox_.close();
    thread_.join();
  }

  void post(std::vector<PostedOutput> outputs);  // With their requests' group locked.

 private:
  void take(PostedOutput posted);
  void process(Delivery& delivery, Output output) const;
  void emit(Delivery& delivery, Output output) const;

  FairWorkers& slow_workers_;
  const Events events_;
  Channel<std::vector<PostedOutput>> inbox_;
  std::jthread thread_;
};

// Gives a request's earlier Outputs their text, and drops those past its end. The last has a Finish
// if they end it.
void replay(const Request& request, std::optional<OutputStage>& stage,
            std::vector<Output>& earlier);

}  // namespace shoal
