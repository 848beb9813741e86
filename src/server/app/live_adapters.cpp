// LiveWeights' part in loading LoRA adapters.

#include <spdlog/logger.h>

#include "base/sleep.h"
#include "cluster/rank/adapter_flags.h"
#include "server/app/live_weights.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kSlotPoll{2};
// Other changes wait behind it, and a client may hold a request open for ever.
constexpr std::chrono::seconds kSlotPatience{60};

}  // namespace

// An unloaded adapter's slot comes free when its requests end.
int64_t LiveWeights::await_slot() {
  const api::AdapterList& adapters = ranks_.adapters();
  if (std::ssize(adapters.named()) == adapters.slots()) {
    throw invalid(fmt::format("all {} slots for adapters are taken", adapters.slots()),
                  "unload one, or start the server with a higher --max-loaded-loras");
  }
  const auto patience = engine_.status().holds_steps ? std::chrono::seconds(1) : kSlotPatience;
  for (const Clock::time_point began = Clock::now(); Clock::now() - began < patience;) {
    if (const std::optional<int64_t> slot = adapters.free_slot()) return *slot;
    sleep_unless_stopped(kSlotPoll, stop_.get_token());
    if (stop_.stop_requested()) throw stopped_by_shutdown();
  }
  throw invalid("requests of an unloaded adapter still hold the last slot",
                "let them end or abort them, and try again");
}

// Steps go on while the ranks read and check it, and wait only while it is copied to its slot.
void LiveWeights::load_adapter(const std::string& name, const std::string& path) {
  check_adapter_name(name);
  const Clock::time_point began = Clock::now();
  const std::vector<WeightAnswer> answers = ranks_.ask(CheckAdapter{path}, stop_.get_token());
  if (const std::optional<std::string> problem = first_problem(answers)) throw invalid(*problem);
  const std::string& identity = answers[0].identity;
  if (std::ranges::count(answers, identity, &WeightAnswer::identity) < std::ssize(answers)) {
    throw invalid(fmt::format("the ranks found different adapters at {}", path),
                  "finish writing it first, and give every node the same files");
  }

  if (const api::AdapterList::Pointer loaded = ranks_.adapters().find(name)) {
    if (loaded->identity == identity) return;  // So a router's call may be repeated.
    throw invalid(fmt::format("another adapter named {:?} is already loaded", name),
                  "unload it first, or use another name");
  }

  const int64_t slot = await_slot();
  const bool was_held = engine_.status().holds_steps;
  const bool had_hold = static_cast<bool>(hold_);
  hold_ranks();
  const std::optional<std::string> problem =
      first_problem(ranks_.ask(InstallAdapter{path, identity, slot}, stop_.get_token()));
  if (!problem)
    ranks_.adapters().add(
        std::make_shared<api::ServedAdapter>(AdapterLease{slot}, name, path, identity));
  if (!had_hold) hold_ = {};
  if (!was_held) engine_.go_on();
  if (problem) throw invalid(*problem);
  call_.log.info("loaded the adapter {:?} from {:?} in {:.3f} s", name, path,
                 cluster::Seconds(Clock::now() - began).count());
}

void LiveWeights::unload_adapter(const std::string& name) {
  const api::AdapterList::Pointer adapter = ranks_.adapters().find(name);
  if (!adapter)
    throw invalid(fmt::format("no adapter named {:.200?} is loaded", name), "see /v1/models");
  ranks_.adapters().remove(adapter);
  call_.log.info("unloaded the adapter {:?}", name);
}

}  // namespace shoal
