#pragma once

#include <filesystem>
#include <map>
#include <string_view>

#include "bench/gpu/peers/peers.h"
#include "bench/gpu/stopwatch.h"

namespace shoal::bench {

// Prints peers' lines under ours, and keeps their ratios for the end of a section.
class Comparison {
 public:
  // With no such module, it says so, and only times that are given to print() are compared.
  Comparison(const Stopwatch& watch, const std::filesystem::path& module);

  void print(const Line& ours, const std::string& peer, const PeerTime& time);
  // Runs the module's peers. One that fails gets a line that says why.
  void time_peers(const Line& ours, const PeerCase& work);
  // Each peer's geometric mean and worst case since the last call.
  void print_summary();

  // Called with the name of a peer that has left the GPU unusable. It must not return.
  std::function<void(const std::string&)> on_lost_gpu;

 private:
  struct Ratio {
    double value;
    std::string case_name;
  };

  const Stopwatch& watch_;
  const PeersModule* module_ = nullptr;
  std::map<std::string, std::vector<Ratio>> ratios_;
};

}  // namespace shoal::bench
