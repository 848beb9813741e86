// `shoal experts`: how even is a recorded load, and how even could it be?

#include "apps/experts/experts_command.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/experts/heat_map.h"
#include "base/error.h"
#include "base/output_file.h"
#include "model/parallel/algorithm_flag.h"
#include "model/parallel/record.h"

namespace shoal {
namespace {

using balance::Algorithm;
using balance::LayerLoad;
using balance::Placement;
using balance::Record;
using balance::Topology;

constexpr int64_t kMostSize = 4096;
constexpr std::array kSides{std::pair("before", &LayerLoad::before),
                            std::pair("after", &LayerLoad::after)};

struct ExpertsOptions {
  std::optional<std::string> record;
  std::optional<std::string> output;
  std::optional<int64_t> ranks;
  std::optional<int64_t> nodes;
  std::optional<int64_t> groups;
  std::optional<int64_t> redundant;
  Algorithm algorithm = Algorithm::kAuto;
  bool as_json = false;
};

// The layout that the flags ask about. What they leave out is as it was recorded.
Topology asked_topology(const ExpertsOptions& options, const Record& record) {
  const auto size = [](std::optional<int64_t> asked, int64_t recorded) {
    return asked.value_or(std::max<int64_t>(recorded, 1));
  };
  if (record.ranks == 0 && !options.ranks) {
    throw invalid("the record does not say how many ranks there are",
                  "give --ep-size, and any --nnodes, --groups and --ep-num-redundant-experts");
  }
  const int64_t experts = std::ssize(record.logical_count[0]);
  const auto& map = record.physical_to_logical_map;
  const int64_t redundant =
      options.redundant.value_or(map.empty() ? 0 : std::ssize(map[0]) - experts);
  const Topology topology{experts + redundant, size(options.ranks, record.ranks),
                          size(options.nodes, record.nodes), size(options.groups, record.groups)};
  balance::check_topology(topology, experts);
  return topology;
}

std::vector<LayerLoad> compare(const Record& record, const Topology& topology,
                               Algorithm algorithm) {
  const Placement trivial =
      balance::trivial_placement(std::ssize(record.logical_count[0]), topology.slots);
  const auto& map = record.physical_to_logical_map;
  const bool has_layout = record.ranks > 0 && !map.empty();
  std::vector<LayerLoad> layers;
  for (int64_t layer = 0; layer < std::ssize(record.logical_count); ++layer) {
    const balance::Counts counts = record.logical_count[layer];
    if (std::ranges::max(counts) == 0) continue;
    const auto load_under = [&](const Placement& placement, int64_t ranks) {
      return balance::RankLoad{balance::rank_loads(counts, placement, ranks),
                               balance::balancedness(counts, placement, ranks)};
    };
    const Placement& old =
        !map.empty() && map[layer].size() == trivial.size() ? map[layer] : trivial;
    layers.push_back(
        {layer,
         {counts.begin(), counts.end()},
         has_layout ? load_under(map[layer], record.ranks) : load_under(old, topology.ranks),
         load_under(balance::rebalance(counts, old, topology, algorithm), topology.ranks)});
  }
  return layers;
}

const LayerLoad& worst_layer(std::span<const LayerLoad> layers,
                             balance::RankLoad LayerLoad::* side) {
  return *std::ranges::min_element(
      layers, {}, [&](const LayerLoad& layer) { return (layer.*side).balancedness; });
}

nlohmann::ordered_json balance_json(const Topology& topology, std::span<const LayerLoad> layers) {
  nlohmann::ordered_json report{{"format", "shoal-experts"},
                                {"version", 1},
                                {"experts", layers[0].expert_tokens.size()},
                                {"slots", topology.slots},
                                {"ranks", topology.ranks},
                                {"nodes", topology.nodes},
                                {"groups", topology.groups}};
  for (const auto& [name, side] : kSides) {
    const LayerLoad& worst = worst_layer(layers, side);
    report[name] = {{"mean_balancedness", balance::mean_balancedness(layers, side)},
                    {"worst_balancedness", (worst.*side).balancedness},
                    {"worst_layer", worst.layer}};
  }
  for (const LayerLoad& layer : layers) {
    nlohmann::ordered_json row{{"layer", layer.layer}, {"expert_tokens", layer.expert_tokens}};
    for (const auto& [name, side] : kSides) {
      row[name] = {{"balancedness", (layer.*side).balancedness},
                   {"rank_tokens", (layer.*side).tokens}};
    }
    report["layers"].push_back(std::move(row));
  }
  return report;
}

void run_experts(const ExpertsOptions& options) {
  const std::optional<std::string>& source = options.record;
  if (!source) throw invalid("no record was given", "write `shoal experts FILE --output FILE.svg`");
  const std::optional<std::string>& output = options.output;
  if (std::error_code absent; output && std::filesystem::equivalent(*source, *output, absent)) {
    throw invalid("--output is the record itself", "choose another name");
  }
  const Record record = balance::read_record(*source);
  const auto has_tokens = [](balance::Counts counts) { return std::ranges::max(counts) > 0; };
  if (std::ranges::none_of(record.logical_count, has_tokens)) {
    throw invalid("the record counts no tokens",
                  "send requests between /start_expert_distribution_record and the dump");
  }
  const Topology topology = asked_topology(options, record);
  const std::vector<LayerLoad> layers = compare(record, topology, options.algorithm);

  const std::string title =
      fmt::format("{} layers of {} experts, balanced for {} slots on {} ranks", layers.size(),
                  record.logical_count[0].size(), topology.slots, topology.ranks);
  if (output) save_file(*output, balance::heat_map(title, layers));
  if (options.as_json) {
    fmt::print("{}\n", balance_json(topology, layers).dump(2));
    return;
  }
  fmt::print("{}\n\nbalancedness   mean   worst\n", title);
  for (const auto& [name, side] : kSides) {
    const LayerLoad& worst = worst_layer(layers, side);
    fmt::print("{:<12}  {:.3f}   {:.3f} in layer {}\n", name,
               balance::mean_balancedness(layers, side), (worst.*side).balancedness, worst.layer);
  }
}

}  // namespace

CommandBody experts_command(FlagTable& flags) {
  constexpr std::string_view kRecorded = "the record's";
  auto& options = flags.keep<ExpertsOptions>();
  flags.section("Files");
  flags
      .text("record=FILE", options.record,
            "the expert recorder's dump, or SGLang's logical_count as JSON; required")
      .bare();
  flags.text("output=FILE", options.output, "where to write a heat map, as SVG");
  flags.sets("json", options.as_json, "print JSON, with every layer, in place of the table");
  flags.section("The layout to balance for");
  flags
      .integer("ep-size|ep=N", options.ranks, 1, kMostSize,
               "ranks that the experts are divided among")
      .by_default(kRecorded);
  flags.integer("nnodes=N", options.nodes, 1, kMostSize, "nodes that those ranks are on")
      .by_default(kRecorded);
  flags.integer("groups=N", options.groups, 1, kMostSize, "the model's routing groups, its n_group")
      .by_default(kRecorded);
  flags
      .integer("ep-num-redundant-experts=N", options.redundant, 0, kMostSize,
               "more expert slots, for copies of busy experts")
      .by_default(kRecorded);
  declare_balancing_algorithm(flags, options.algorithm);
  return [&] { run_experts(options); };
}

}  // namespace shoal
