// `shoal plan`: do these flags fit, or which layouts would, and how fast are they?

#include <fmt/ranges.h>

#include <charconv>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/output_file.h"
#include "base/units.h"
#include "cluster/diagnosis/rates_file.h"
#include "cluster/launch/numa_layout.h"
#include "cluster/rank/rank.h"
#include "compute/registry/back_end.h"
#include "compute/registry/host_side.h"
#include "model/plan/plan_report.h"
#include "model/plan/search.h"
#include "server/app/commands.h"
#include "server/app/launch_check.h"
#include "server/app/server_info.h"
#include "server/app/speed_report.h"

namespace shoal {
namespace {

constexpr int64_t kUsualRequestLength = 4096;

// What `shoal plan` takes besides the flags of `shoal serve`.
struct PlanQuestion {
  std::optional<speed::Card> card;
  std::optional<std::string> card_memory;
  std::optional<std::string> host_memory;
  std::optional<int64_t> gpus;
  int64_t gpus_per_node = 8;
  std::optional<int64_t> request_length;
  bool as_json = false;
  SpeedQuestion speed;
};

void declare_plan_flags(FlagTable& flags, PlanQuestion& question) {
  flags.section(kPlanning.title);
  FlagTable::Meanings<std::optional<speed::Card>> cards;
  for (const speed::Card& card : speed::cards()) cards.emplace_back(card.name, card);
  flags.mapped("gpu=NAME", question.card, cards, "the GPU to plan for")
      .refusing("a100 a800 l40s b200 b300 gb200 gb300 rtx4090 rtx5090 mi300x mi325x mi355x",
                "that card is not a Hopper GPU")
      .by_default("this machine's device");
  flags.text("gpu-memory=SIZE", question.card_memory,
             "plan for a GPU with this much memory, such as 80GiB");
  flags.text("host-memory=SIZE", question.host_memory, "what a node has for offloaded experts")
      .by_default("this machine's, or with a named GPU as much as they need");
  flags.integer("gpus|num-gpus|gpu-count=N", question.gpus, 1, 4096,
                "list the layouts that fit this many GPUs, unless a layout is given; with "
                "--input-len and the like, rank them by speed");
  flags.integer("gpus-per-node=N", question.gpus_per_node, 1, 4096,
                "how many of the named GPUs a node has");
  flags
      .integer("request-length=N", question.request_length, 1, INT32_MAX,
               "say how many requests of this many tokens fit")
      .by_default("4096, or the longest request");
  flags.sets("json", question.as_json, "print only JSON");
  declare_speed_flags(flags, question.speed);
}

// Card makers' gigabytes are binary, so GB and GiB mean the same here.
int64_t parse_memory(std::string_view flag, const std::string& text) {
  double amount = 0;
  const char* end = text.data() + text.size();
  std::string unit = lower_case({std::from_chars(text.data(), end, amount).ptr, end});
  std::erase(unit, ' ');
  int64_t scale = 0;
  if (unit == "g" || unit == "gb" || unit == "gib" || (unit.empty() && amount <= 4096))
    scale = kGiB;
  if (unit == "m" || unit == "mb" || unit == "mib") scale = kMiB;
  if (unit == "b" || (unit.empty() && amount >= 0x1p24)) scale = 1;
  const double bytes = amount * static_cast<double>(scale);
  if (bytes >= 1 && bytes <= 0x1p46) return static_cast<int64_t>(bytes);
  throw invalid(fmt::format("{} {} is not a size that can be read one way", flag, text),
                "write it like 80GiB or 81559MiB");
}

// The fewest nodes that hold equal shares.
int64_t nodes_for(int64_t gpus, int64_t gpus_per_node) {
  int64_t nodes = ceil_div(gpus, gpus_per_node);
  while (gpus % nodes != 0) ++nodes;
  return nodes;
}

bool names_gpu(const PlanQuestion& question) { return question.card || question.card_memory; }

BackEnd planned_device(const Invocation& call, const PlanQuestion& question) {
  if (!names_gpu(question)) {
    if (question.gpus) throw invalid("--gpus does not say which card", "add --gpu or --gpu-memory");
    return local_back_end(call.options, 0, call.log);
  }
  const DeviceOptions& device = call.options.device;
  if (device.name.value_or("cuda") != "cuda") {
    throw invalid(fmt::format("a GPU was named together with --device {}", *device.name),
                  "drop one of the two");
  }
  BackEnd gpu = imagined_gpu(
      device, question.card_memory
                  ? parse_memory("--gpu-memory", *question.card_memory)
                  : question.card.value().memory_mib * 99 / 100 * kMiB);  // The driver keeps 1%.
  add_host_side(gpu, device, 0, call.options.plan.layout.node_ranks());
  return gpu;
}

BackEnd planned_back_end(const Invocation& call, const PlanQuestion& question) {
  BackEnd back_end = planned_device(call, question);
  if (question.host_memory)
    back_end.hardware.host.memory_bytes = parse_memory("--host-memory", *question.host_memory);
  return back_end;
}

// Throws an Error unless a node has a GPU for each of its ranks.
void check_node_size(const Invocation& call, const PlanQuestion& question) {
  const Options& options = call.options;
  const LayoutOptions& layout = options.plan.layout;
  if (options.cluster.in_process) return;
  if (!names_gpu(question)) {
    local_back_end(options, layout.node_ranks() - 1, call.log);
    return;
  }
  const int64_t needed =
      options.device.first_gpu + (layout.node_ranks() - 1) * options.device.gpu_step + 1;
  const int64_t present = question.gpus_per_node;
  if (needed <= present) return;
  std::string remedy = "lower --base-gpu-id or --gpu-id-step";
  if (layout.node_ranks() > present) {
    remedy = layout.dp > 1 && !layout.dp_attention
                 ? "lower --dp-size, and start more servers behind `shoal router`"
                 : fmt::format("use --nnodes {}", nodes_for(layout.replica_ranks(), present));
  }
  throw invalid(
      fmt::format("the layout needs {} GPUs on one node, and a node has {}", needed, present),
      remedy + "; or for larger nodes, give --gpus-per-node");
}

void print_json(const nlohmann::ordered_json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

int64_t request_length(const PlanQuestion& question, const MemoryPlan& plan) {
  return question.request_length.value_or(std::min(plan.longest_request(), +kUsualRequestLength));
}

// Why `shoal serve` would not run a plan that fits.
std::vector<std::string> refusals_of(const BackEnd& back_end, const MemoryPlan& plan) {
  try {
    back_end.sizing->check_supported(plan.workload);
  } catch (const Error& error) {
    return {error.what()};
  }
  return {};
}

// A model, the flags that are left for it, and the device to plan for.
struct Planned {
  const Invocation& call;
  const PlanQuestion& question;
  const ModelConfig& model;
  PlanOptions options;
  BackEnd back_end;

  std::vector<WorkingLayout> layouts(int64_t gpus, int64_t nodes) const {
    return find_layouts(model, options, back_end.hardware, *back_end.sizing, gpus, nodes);
  }
};

// Names the smallest deployment that holds the model, if there is one.
std::string fewest_gpus(const Planned& planned, int64_t tried) {
  for (int64_t count = 2; count <= 256; count *= 2) {
    if (count > tried &&
        !planned.layouts(count, nodes_for(count, planned.question.gpus_per_node)).empty()) {
      return fmt::format("it fits on {0} of these GPUs: `shoal plan --gpus {0}` lists the layouts",
                         count);
    }
  }
  return "no layout of up to 256 of these GPUs holds it with these flags";
}

// A further line of a remedy, if offloading would let one of these layouts hold the model.
std::string offloading_remedy(Planned planned, const std::vector<LayoutOptions>& layouts) {
  if (!planned.back_end.hardware.gpu || planned.options.offload.is_wanted()) return {};
  planned.options.offload.flag = "--offload-experts";
  const int64_t room = std::exchange(planned.back_end.hardware.host.memory_bytes, INT64_MAX);
  const int64_t tables = planned.model.ngram_table_bytes();
  std::string remedy;
  int64_t least = INT64_MAX;
  for (const LayoutOptions& layout : layouts) {
    planned.options.layout = layout;
    MemoryPlan plan;
    const bool fits = Refusals().attempt([&] {
      plan = make_plan(planned.model, planned.options, planned.back_end.hardware,
                       *planned.back_end.sizing);
    });
    const int64_t bytes = plan.host.total() * layout.node_ranks() + tables;
    if (!fits || bytes >= least) continue;
    least = bytes;
    remedy = fmt::format(
        "\nor add {}--offload-experts: the CPU then runs {} of each layer's {} experts, from {} of "
        "host memory{}{}{}",
        layouts.size() > 1 ? layout_flags(layout) + " " : "",
        plan.split.offloaded() * plan.layout.expert_groups, plan.layout.all_slots(),
        format_bytes(bytes), layout.nodes > 1 ? " on each node" : "",
        tables > 0 ? ", with the n-gram tables" : "",
        bytes > room
            ? fmt::format("; that needs a larger host than this one of {}", format_bytes(room))
            : "");
  }
  return remedy;
}

// The layouts for the --gpus.
struct Offers {
  int64_t nodes = 1;
  std::vector<WorkingLayout> whole;  // For one server.
  int64_t servers = 1;
  std::vector<WorkingLayout> replicated;  // For each of the most `servers` that hold the model.
};

Offers find_offers(Planned planned) {
  const Invocation& call = planned.call;
  const int64_t count = planned.question.gpus.value();
  const int64_t& given_nodes = call.options.plan.layout.nodes;
  const int64_t per_node = planned.question.gpus_per_node;
  const int64_t nodes = call.flags.given(&given_nodes) ? given_nodes : nodes_for(count, per_node);
  if (count > nodes * per_node) {
    throw invalid(fmt::format("--gpus {} is more than --nnodes {} holds, at {} a node", count,
                              nodes, per_node),
                  "drop --nnodes; or for larger nodes, give --gpus-per-node");
  }
  planned.options.layout.exchange = call.options.layout_wishes.all_to_all;
  Offers offers{.nodes = nodes};
  offers.whole = planned.layouts(count, nodes);
  // Within a node, --dp-size makes the replicas.
  for (int64_t servers = nodes; servers > 1 && offers.replicated.empty(); --servers) {
    if (nodes % servers != 0 || count % servers != 0) continue;
    offers.servers = servers;
    offers.replicated = planned.layouts(count / servers, nodes / servers);
  }
  if (offers.whole.empty() && offers.replicated.empty()) {
    throw invalid(
        fmt::format(
            "no layout fits this model on {} GPUs of {}, over {} node{}{}", count,
            format_bytes(planned.back_end.hardware.memory_bytes), nodes, nodes == 1 ? "" : "s",
            planned.options.layout.lost_ranks ? ", and regroups as --max-lost-ranks asks" : ""),
        fewest_gpus(planned, count) +
            offloading_remedy(
                planned, dividing_layouts(planned.model, count, nodes, planned.options.layout)));
  }
  return offers;
}

nlohmann::ordered_json full_plan_json(const Planned& planned, const MemoryPlan& plan) {
  nlohmann::ordered_json json = plan_json(plan, request_length(planned.question, plan));
  json["request_memory_bytes"] = planned.call.options.request_memory_bytes;
  json["numa_layout"] = numa_info(planned.call.options);
  json["serve_refuses"] = refusals_of(planned.back_end, plan);
  return json;
}

std::string launch_command(const Planned& planned, const LayoutOptions& layout) {
  return fmt::format("shoal serve {} {}", planned.call.flags.command_line(kPlanning),
                     layout_flags(layout));
}

nlohmann::ordered_json layouts_json(const Planned& planned,
                                    const std::vector<WorkingLayout>& layouts) {
  auto listed = nlohmann::ordered_json::array();
  for (const auto& [options, plan] : layouts) {
    listed.emplace_back(full_plan_json(planned, plan))["command"] =
        launch_command(planned, options);
  }
  return listed;
}

void print_layouts(const Planned& planned, const std::vector<WorkingLayout>& layouts) {
  for (const auto& [options, plan] : layouts) {
    fmt::print("\n{} KV tokens in all, {} a rank; weights {} a rank\n  fit at once: {}\n  {}\n",
               grouped(plan.total_kv_tokens()), grouped(plan.kv_tokens()),
               format_bytes(plan.bytes.weights),
               capacity_text(plan, request_length(planned.question, plan)),
               launch_command(planned, options));
    if (plan.split.offloads()) {
      fmt::print("  the CPU runs {} of a rank's {} experts, from {} of host memory a rank\n",
                 plan.split.offloaded(), plan.split.slots, format_bytes(plan.host.total()));
    }
    if (plan.longest_request() < std::min(kUsualRequestLength, plan.limits.context_length))
      fmt::print("  warning: it has room for no request above {} tokens\n",
                 grouped(plan.longest_request()));
    for (const std::string& refusal : refusals_of(planned.back_end, plan)) {
      fmt::print("  `shoal serve` cannot run it: {}\n", refusal);
    }
  }
}

SpeedReport rank_by_speed(const Planned& planned, const speed::Rates& rates, int64_t nodes) {
  const Invocation& call = planned.call;
  const SpeedQuestion& question = planned.question.speed;
  if (!question.concurrencies.empty()) {
    throw invalid("--max-concurrency is for one layout, and --gpus ranks many",
                  "give a layout; or bound the load with --max-ttft-ms or --max-tpot-ms");
  }
  if (const OffloadOptions& offload = planned.options.offload; offload.is_wanted()) {
    throw invalid(fmt::format("--gpus does not rank layouts with {}", offload.flag),
                  "give a layout, such as --tp-size, to predict its speed");
  }
  speed::Search search{
      .model = planned.model,
      .options = planned.options,
      .keeps_dispatch_tokens = call.flags.given(&call.options.plan.dispatch_tokens),
      .hardware = planned.back_end.hardware,
      .sizing = *planned.back_end.sizing,
      .rates = rates,
      .traffic = question.traffic,
      .limits = question.limits(),
      .nodes = nodes,
      .node_ranks = planned.question.gpus.value() / nodes,
      .threads = available_cores()};
  search.options.layout.exchange = call.options.layout_wishes.all_to_all;
  return report_ranking(search, question, call.flags.command_line(kPlanning));
}

void print_offers(const Planned& planned, const Offers& offers,
                  const std::optional<SpeedReport>& predicted) {
  const int64_t count = planned.question.gpus.value();
  const bool has_replicas = !offers.replicated.empty();
  if (planned.question.as_json) {
    nlohmann::ordered_json json{{"version", 1}, {"layouts", layouts_json(planned, offers.whole)}};
    json["replicated"] = nullptr;
    if (has_replicas) {
      json["replicated"] = {{"servers", offers.servers},
                            {"layouts", layouts_json(planned, offers.replicated)}};
    }
    if (predicted) json["speed"] = predicted->json;
    print_json(json);
    return;
  }
  if (predicted) return fmt::print("{}", predicted->text);
  fmt::print("Layouts for {} GPUs of {}, most KV first:\n{}", count,
             format_bytes(planned.back_end.hardware.memory_bytes),
             offers.whole.empty() ? "\nNone uses them all as one server.\n" : "");
  print_layouts(planned, offers.whole);
  if (!has_replicas) return;
  fmt::print(
      "\nOr {} replicas of {} GPUs, as servers behind `shoal router`. The figures are for each:\n",
      offers.servers, count / offers.servers);
  print_layouts(planned, offers.replicated);
}

MemoryPlan plan_or_explain(const Planned& planned) {
  const BackEnd& back_end = planned.back_end;
  try {
    return make_plan(planned.model, planned.options, back_end.hardware, *back_end.sizing);
  } catch (const DoesNotFit& error) {
    const std::string more = back_end.hardware.gpu
                                 ? fewest_gpus(planned, planned.options.layout.world_size() - 1)
                                 : "--request-memory-gib has been set aside already\n"
                                   "to plan for other hardware, add --gpu";
    const char* spare = planned.options.layout.lost_ranks
                            ? "\na lower --max-lost-ranks needs fewer experts on each rank"
                            : "";
    throw invalid(error.what(), error.remedy() + spare + "\n" + more +
                                    offloading_remedy(planned, {planned.options.layout}));
  }
}

void print_plan(const Planned& planned, const MemoryPlan& plan,
                const std::optional<SpeedReport>& predicted) {
  const Invocation& call = planned.call;
  const PlanQuestion& question = planned.question;
  if (question.as_json) {
    nlohmann::ordered_json json = full_plan_json(planned, plan);
    if (predicted) json["speed"] = predicted->json;
    print_json(json);
    return;
  }
  if (const std::string& chosen = call.options.layout_wishes.numa.summary; !chosen.empty())
    fmt::print("{:<16} {}\n", "layout", chosen);
  fmt::print("{}", plan_text(plan, request_length(question, plan)));
  fmt::print("\nhost memory for requests {:>7}{}\n",
             format_bytes(call.options.request_memory_bytes),
             call.flags.given(&call.options.request_memory_bytes)
                 ? ""
                 : " on this machine; see --request-memory-gib");
  if (!plan.warnings.empty())
    fmt::print("\nwarning: {}\n", fmt::join(plan.warnings, "\nwarning: "));
  if (const auto refusals = refusals_of(planned.back_end, plan); !refusals.empty()) {
    fmt::print("\nThis fits, but `shoal serve` cannot run it:\n  {}\n",
               fmt::join(refusals, "\n  "));
  }
  if (predicted) fmt::print("\n{}", predicted->text);
}

// What runs last sees only the flags that were taken, and says so if there were others.
template <class Check>
void check_fit(const FlagTable& flags, Refusals& refusals, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    refusals.add(
        flags.refusals().empty()
            ? error
            : invalid(fmt::format("without the refused flags, {}", error.what()), error.remedy()));
  }
}

// A ranking's servers take whole nodes, all of one size.
void keep_to_whole_nodes(const Invocation& call, PlanQuestion& question) {
  const int64_t over = *question.gpus % question.gpus_per_node;
  if (over == 0 || over == *question.gpus || call.flags.given(&call.options.plan.layout.nodes))
    return;
  call.log.warn(
      "ranking {} of the {} GPUs, since a node has {}; for smaller nodes, give --gpus-per-node",
      *question.gpus - over, *question.gpus, question.gpus_per_node);
  *question.gpus -= over;
}

// Rates that one rank measured have no links, and so predict for one rank alone.
bool allows_several_ranks(const Invocation& call, const SpeedQuestion& question) {
  try {
    if (!question.rates_file || read_rates(*question.rates_file).within_node) return true;
  } catch (const Error&) {
    return false;  // rates_for() reports it.
  }
  if (!call.options.layout_wishes.is_given && numa_domains().size() > 1) {
    call.log.warn(
        "the rates are those of one rank, so this plan is too; `shoal serve` may take one for "
        "each NUMA node, as `shoal check` does without --tp-size");
  }
  return false;
}

// `own` is the call's options, which get a layout if they have none.
void run_plan(const Invocation& call, Options& own, const ServerOptions& server,
              PlanQuestion question) {
  const FlagTable& flags = call.flags;
  const LayoutOptions& layout = call.options.plan.layout;
  const bool searches = question.gpus && !call.options.layout_wishes.is_given;
  if (searches && question.speed.is_asked) keep_to_whole_nodes(call, question);
  LaunchCheck check(call);
  Refusals& refusals = check.refusals();
  if (refusals.empty() && check.model() && !names_gpu(question) && !question.gpus &&
      allows_several_ranks(call, question.speed)) {
    take_numa_layout(call, own, &*check.model());
  }
  std::optional<BackEnd> back_end;
  if (flags.is_understood() && !flags.refused(&question.card) &&
      !flags.refused(&call.options.device.name)) {
    refusals.attempt([&] { back_end = planned_back_end(call, question); });
  }
  check.check_files(server);
  const std::optional<PlanOptions> options = check.check_layout(/*is_searched=*/searches);
  if (back_end && back_end->hardware.gpu && !searches) {
    refusals.attempt([&] { check_node_size(call, question); });
    if (question.gpus && *question.gpus != layout.world_size()) {
      refusals.add(invalid(fmt::format("the layout uses {} GPUs, and --gpus says {}",
                                       layout.world_size(), *question.gpus),
                           "drop --gpus, or drop the layout's flags to list those that fit"));
    }
  }
  std::optional<speed::Rates> rates;
  if (back_end && question.speed.is_asked)
    refusals.attempt([&] { rates = rates_for(call, question.speed, question.card, *back_end); });
  if (!options || !back_end) {
    refusals.throw_if_any();
  }

  const Planned planned{call, question, check.model().value(), options.value(), back_end.value()};
  Offers offers;
  MemoryPlan plan;
  check_fit(flags, refusals, [&] {
    if (searches) {
      offers = find_offers(planned);
    } else {
      plan = plan_or_explain(planned);
      place_experts(call.options.balancing, plan);
      const KernelLibraries libraries = libraries_in_effect(
          planned.back_end, plan.workload, plan.limits.page_size, plan.limits.draft_tokens);
      std::ranges::copy(idle_library_flags(call.options.device, libraries),
                        std::back_inserter(plan.warnings));
    }
  });
  refusals.throw_if_any();
  std::optional<SpeedReport> predicted;
  if (searches) {
    if (rates) predicted = rank_by_speed(planned, *rates, offers.nodes);
    print_offers(planned, offers, predicted);
  } else {
    if (rates) {
      speed::ServerModel model(plan, planned.options.role, *planned.back_end.sizing, *rates,
                               question.speed.traffic);
      predicted = report_server(model, question.speed, *rates);
    }
    if (layout.nodes > 1 && !call.options.cluster.leader) {
      call.log.info("`shoal serve` will also need --dist-init-addr, and each node's --node-rank");
    }
    print_plan(planned, plan, predicted);
  }
  if (predicted && question.speed.chart) save_file(*question.speed.chart, predicted->chart);
  if (!predicted && !question.as_json) call.log.info("for speed, add --input-len and --output-len");
}

}  // namespace

CommandBody plan_command(FlagTable& flags) {
  auto& options = flags.keep<Options>();
  auto& question = flags.keep<PlanQuestion>();
  auto& server = flags.keep<ServerOptions>();
  declare_serve_flags(flags, options, server);
  declare_plan_flags(flags, question);
  flags.defer_refusals();
  return [&] {
    spdlog::logger log = stderr_log(options.log_level, /*with_times=*/false);
    for (const std::string& note : flags.notes()) log.info("{}", note);
    run_plan({flags, options, flags.environment(), log}, options, server, question);
  };
}

}  // namespace shoal
