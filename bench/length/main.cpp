// How the host's work grows with a conversation's length. No model is computed.

#include "bench/length/steps.h"
#include "bench/length/turns.h"
#include "bench/timing.h"
#include "flags/flag_table.h"
#include "flags/help.h"

namespace shoal::bench {
namespace {

constexpr std::array<int64_t, 3> kLengths{10'000, 100'000, 1'000'000};

// Prints each cost's median over the rounds. The lengths take turns, so all see one machine.
void report(int64_t rounds, const std::function<Costs(int64_t tokens)>& measure) {
  std::vector<std::string> names;
  std::map<std::string, std::map<int64_t, std::vector<double>>> samples;
  for (int64_t round = 0; round < rounds; ++round) {
    for (const int64_t tokens : kLengths) {
      for (const auto& [name, seconds] : measure(tokens)) {
        if (!samples.contains(name)) names.push_back(name);
        samples[name][tokens].push_back(seconds);
      }
    }
  }
  for (const std::string& name : names) {
    fmt::print("| {} |", name);
    for (const int64_t tokens : kLengths) {
      const std::vector<double>& times = samples[name][tokens];
      const double micros = times.empty() ? 0 : 1e6 * median(times);
      if (times.empty()) {
        fmt::print(" |");
      } else if (micros < 1000) {
        fmt::print(" {:.{}f} µs |", micros, micros < 10 ? 1 : 0);
      } else {
        fmt::print(" {:.{}f} ms |", micros / 1000, micros < 10'000 ? 1 : 0);
      }
    }
    fmt::print("\n");
  }
}

void run(const std::vector<std::string>& words) {
  std::string folder;
  int64_t rounds = 5;
  FlagTable flags;
  flags.section("Load");
  flags.text("tokenizer-path=FOLDER", folder, "a model's tokenizer and chat template");
  flags.integer("rounds=N", rounds, 1, 1000, "of which each figure is the median");
  if (asks_for_help(words)) {
    fmt::print("Measures the host's work at three lengths of prompt.\n{}", flags_help(flags));
    return;
  }
  flags.parse(words);
  if (folder.empty()) throw invalid("--tokenizer-path is required", "give a model's folder");
  // It is never destroyed, since its ranks are not told to stop.
  auto* turns = new Turns(folder, kLengths.back());
  fmt::print("| Work | 10,000 tokens | 100,000 | 1,000,000 |\n|---|---|---|---|\n");
  report(rounds, [&](int64_t tokens) { return turns->by_stage(tokens); });
  report(rounds, step_costs);
  report(rounds, special_step_costs);
  for (const bool routed : {false, true})
    report(rounds, [&](int64_t tokens) { return turns->through_http(tokens, routed); });
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  shoal::bench::run_and_exit([&] { shoal::bench::run({argv + 1, argv + argc}); });
}
