// Times the CUDA back end beside library peers. docs/cuda.md has the method.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <span>

#include "base/error.h"
#include "bench/gpu/sections.h"
#include "compute/cuda/cuda_module.h"
#include "flags/help.h"

namespace shoal::bench {
namespace {

struct Section {
  std::string_view name;
  void (*run)(const Stopwatch& watch, Comparison& peers);
  bool any_model = false;
};

template <void (*kRun)(const Stopwatch&)>
void alone(const Stopwatch& watch, Comparison& /*peers*/) {
  kRun(watch);
}

constexpr Section kSections[] = {{"dense", time_dense, true},
                                 {"grouped", time_grouped, true},
                                 {"decode", alone<time_mla_decode>},
                                 {"prefill", time_mla_prefill},
                                 {"gqa", time_grouped_query, true},
                                 {"sparse", time_sparse_attention},
                                 {"moe", alone<time_moe_layer>, true},
                                 {"gguf", alone<time_gguf>, true},
                                 {"exchange", alone<time_exchange>},
                                 {"step", alone<time_decode_step>},
                                 {"deterministic", alone<time_deterministic_step>},
                                 {"shard", alone<time_shard_step>},
                                 {"sparse-layer", alone<time_sparse_layer>},
                                 {"norms", alone<time_norms>},
                                 {"window", alone<time_window_attention>, true},
                                 {"window-writes", alone<time_window_writes>, true},
                                 {"streams", alone<time_streams>, true},
                                 {"v4-step", alone<time_v4_step>, true},
                                 {"recurrent", alone<time_recurrences>, true},
                                 {"hybrid-attention", alone<time_hybrid_attention>, true},
                                 {"hybrid-rows", alone<time_hybrid_rows>, true},
                                 {"narrow-experts", alone<time_narrow_experts>, true},
                                 {"offload", alone<time_offloaded_experts>},
                                 {"offload-step", alone<time_offloaded_step>},
                                 {"tiles", alone<sweep_tiles>}};

std::vector<Section> choose_sections(const std::vector<std::string>& names,
                                     const std::string& model) {
  const auto suits = [&](const Section& section) { return section.any_model || model == "r1"; };
  std::vector<Section> chosen;
  if (names.empty()) std::ranges::copy_if(kSections, std::back_inserter(chosen), suits);
  for (const std::string& name : names) {
    const auto* section = std::ranges::find(kSections, name, &Section::name);
    if (section == std::end(kSections)) {
      throw invalid(fmt::format("there is no section {}", name), "`gpu_bench --list` names them");
    }
    if (!suits(*section)) {
      throw invalid(fmt::format("the section {} has only R1's shapes", name), "leave out --model");
    }
    chosen.push_back(*section);
  }
  return chosen;
}

// After a fault or a hang, only a new program can use the GPU.
[[noreturn]] void restart_without(const std::string& peer, const GpuOptions& options,
                                  std::span<const Section> remaining) {
  fmt::print("starting this section again, without {}\n", peer);
  std::vector<std::string> words = {"gpu_bench"};
  for (const Section& section : remaining) words.emplace_back(section.name);
  words.insert(words.end(), {"--model", options.model, "--without", peer});
  words.insert(words.end(), options.without.begin(), options.without.end());
  if (options.deep_gemm) words.emplace_back("--deep-gemm");
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execv("/proc/self/exe", arguments.data());
  throw failure(fmt::format("cannot start again: {}", system_message(errno)));
}

void benchmark(const std::vector<std::string>& words) {
  GpuOptions options{.module = cuda_module_path()};
  std::vector<std::string> names;
  bool lists = false;
  FlagTable flags;
  flags.section("Flags");
  flags.text("sections+NAME", names, "the sections to run").by_default("all").bare();
  flags.choice("model=NAME", options.model, {"r1", "v4-flash"},
               "whose shapes the dense, grouped and moe sections take");
  flags.sets("deep-gemm", options.deep_gemm,
             "in dense, grouped, moe and sparse, time the back end with its DeepGEMM flags");
  flags.sets("no-peers", options.no_peers, "do not load the library peers");
  flags.text("without+PEER", options.without, "leave out the library peers whose names start so");
  flags.sets("list", lists, "print the sections' names");
  flags.sets("rehearse", options.rehearse,
             "run each call once at a small size, and print no figure");
  if (asks_for_help(words)) {
    fmt::print("usage: gpu_bench [SECTION...] [flags]\n{}", flags_help(flags));
    return;
  }
  flags.parse(words);
  const std::vector<Section> chosen = choose_sections(names, options.model);
  if (lists) {
    for (const Section& section : chosen) fmt::print("{}\n", section.name);
    return;
  }

  const Stopwatch watch(options);
  Comparison peers(watch, options.module.parent_path() / "libgpu_bench_peers.so");
  for (auto section = chosen.begin(); section != chosen.end(); ++section) {
    peers.on_lost_gpu = [&](const std::string& peer) {
      restart_without(peer, options, {section, chosen.end()});
    };
    section->run(watch, peers);
    peers.print_summary();
  }
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A run that is cut short keeps its lines.
  try {
    shoal::bench::benchmark({argv + 1, argv + argc});
    return 0;
  } catch (const shoal::Error& error) {
    const bool absent = error.kind() == shoal::ErrorKind::kUnavailable;
    std::fprintf(stderr, "error: %s%s\n       %s\n",
                 absent ? "there is no GPU to use, so nothing was measured: " : "", error.what(),
                 error.remedy().c_str());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
  }
  return 1;
}
