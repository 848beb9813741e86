// Times the CUDA back end on DeepSeek-R1's shapes. docs/cuda.md has the method.

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "bench/gpu/sections.h"
#include "compute/cuda/cuda_module.h"
#include "flags/help.h"

namespace shoal::bench {
namespace {

struct Section {
  std::string_view name;
  void (*run)(const Stopwatch& watch);
};

constexpr Section kSections[] = {{"dense", time_dense},
                                 {"grouped", time_grouped},
                                 {"decode", time_mla_decode},
                                 {"prefill", time_mla_prefill},
                                 {"sparse", time_sparse_attention},
                                 {"moe", time_moe_layer},
                                 {"step", time_decode_step},
                                 {"deterministic", time_deterministic_step},
                                 {"shard", time_shard_step}};

void benchmark(const std::vector<std::string>& words) {
  GpuOptions options{.module = cuda_module_path()};
  std::vector<std::string> names;
  bool lists = false;
  FlagTable flags;
  flags.section("Flags");
  flags.text("sections+NAME", names, "the sections to run").by_default("all").bare();
  flags.sets("list", lists, "print the sections' names");
  flags.sets("rehearse", options.rehearse,
             "run each call once at a small size, and print no figure");
  if (asks_for_help(words)) {
    fmt::print("usage: gpu_bench [SECTION...] [flags]\n{}", flags_help(flags));
    return;
  }
  flags.parse(words);
  if (lists) {
    for (const Section& section : kSections) fmt::print("{}\n", section.name);
    return;
  }

  std::vector<Section> chosen;
  for (const std::string& name : names) {
    const auto* section = std::ranges::find(kSections, name, &Section::name);
    if (section == std::end(kSections)) {
      throw invalid(fmt::format("there is no section {}", name), "`gpu_bench --list` names them");
    }
    chosen.push_back(*section);
  }
  if (chosen.empty()) chosen.assign(std::begin(kSections), std::end(kSections));
  const Stopwatch watch(options);
  for (const Section& section : chosen) section.run(watch);
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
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
