#include "bench/gpu/comparison.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/timing.h"

namespace shoal::bench {

Comparison::Comparison(const Stopwatch& watch, const std::filesystem::path& module)
    : watch_(watch) {
  if (watch.options().rehearse || watch.options().no_peers) return;
  void* library = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) module_ = static_cast<const PeersModule*>(dlsym(library, kPeersSymbol));
  if (module_ != nullptr) return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  fmt::print("no library peers, which `make gpu-checks` builds: {}\n", dlerror());
}

void Comparison::print(const Line& ours, const std::string& peer, const PeerTime& time) {
  const std::string name = time.part.empty() ? peer : fmt::format("{}, {}", peer, time.part);
  const double ratio = median(time.seconds) / median(ours.seconds);
  watch_.print({"  " + name, ours.cost, time.seconds},
               fmt::format("{:8.2f}{}{}", ratio, time.setting.empty() ? "" : "  ", time.setting));
  if (!watch_.options().rehearse) ratios_[name].push_back({ratio, ours.name});
}

void Comparison::time_peers(const Line& ours, const PeerCase& work) {
  if (module_ == nullptr) return;
  for (const Peer& peer : module_->peers_for(work)) {
    const auto names_it = [&](const std::string& start) { return peer.name.starts_with(start); };
    if (std::ranges::any_of(watch_.options().without, names_it)) continue;
    try {
      for (const PeerTime& time : peer.time()) print(ours, peer.name, time);
    } catch (const std::exception& error) {
      fmt::print("  {} failed: {}\n", peer.name, error.what());
      if (module_->lost_gpu()) on_lost_gpu(peer.name);
    }
  }
}

void Comparison::print_summary() {
  for (const auto& [name, ratios] : ratios_) {
    double logs = 0;
    for (const Ratio& ratio : ratios) logs += std::log(ratio.value);
    const Ratio& worst = *std::ranges::min_element(ratios, {}, &Ratio::value);
    fmt::print("{}: geometric mean {:.2f} over {}; worst {:.2f} at {}\n", name,
               std::exp(logs / static_cast<double>(ratios.size())), ratios.size(), worst.value,
               worst.case_name);
  }
  ratios_.clear();
}

}  // namespace shoal::bench
