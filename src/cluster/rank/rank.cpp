#include "cluster/rank/rank.h"

#include <fmt/ranges.h>
#include <spdlog/logger.h>

#include <set>
#include <utility>

#include "base/units.h"
#include "cluster/rank/cache_identity.h"
#include "cluster/rank/numa_placement.h"
#include "cluster/rank/shared_settings.h"
#include "compute/offload/offload_device.h"
#include "model/parallel/expert_slots.h"
#include "model/parallel/record.h"
#include "model/parallel/residency.h"
#include "model/plan/plan_report.h"
#include "runtime/check/exchanges.h"
#include "runtime/check/kernels.h"
#include "runtime/check/offloading.h"

namespace shoal {
namespace {

BackEnd back_end_of(const Invocation& call, int64_t number, bool is_late) {
  const int64_t node_ranks = call.options.plan.layout.node_ranks();
  BackEnd back_end = local_back_end(call.options, number % node_ranks, call.log);
  // What the libraries take will be measured, so an estimate must not refuse what fits.
  if (back_end.free_bytes) back_end.hardware.library_bytes = 0;
  // The other replicas already hold their offloaded experts, so all that is free is this one's.
  const LayoutOptions& layout = call.options.plan.layout;
  if (is_late && back_end.hardware.gpu)
    back_end.hardware.host.memory_bytes *= layout.world_size() / layout.replica_ranks();
  return back_end;
}

MemoryPlan plan_to_serve(PlanOptions options, const ModelConfig& model, const BackEnd& back_end,
                         int64_t number) {
  options.stage = number / options.layout.tp % options.layout.pp;
  MemoryPlan plan = make_plan(model, options, back_end.hardware, *back_end.sizing);
  back_end.sizing->check_supported(plan.workload);
  plan.layout.rank = number % plan.layout.ranks;
  return plan;
}

// How many experts and slots fit depends on memory, which may differ from rank to rank.
MemoryPlan first_plan(PlanOptions options, const ModelConfig& model, const BackEnd& back_end,
                      int64_t number, const RankTies& ties) {
  if (options.offload.is_wanted() && options.offload.follows_memory()) {
    BackEnd estimated = back_end;  // Experts are loaded before the libraries' share is known.
    estimated.hardware.library_bytes.reset();
    options.offload.resident =
        ties.least_of(plan_to_serve(options, model, estimated, number).resident_experts());
  }
  MemoryPlan plan = plan_to_serve(options, model, back_end, number);
  if (!plan.limits.recurrent) return plan;
  options.slots = ties.least_of(plan.slots());
  return options.slots == plan.slots() ? plan : plan_to_serve(options, model, back_end, number);
}

void require_unchanged(const Fingerprint& now, const Fingerprint& at_start) {
  std::set<std::pair<std::string_view, uint32_t>> known;
  for (size_t i = 0; i < at_start.tensors.size(); ++i)
    known.emplace(at_start.tensors[i], at_start.checksums[i]);
  for (size_t i = 0; i < now.tensors.size(); ++i) {
    if (known.contains({now.tensors[i], now.checksums[i]})) continue;
    throw failure(fmt::format("{} has changed since the server started", now.tensors[i]));
  }
}

std::string drafter_of(const MemoryPlan& plan) {
  if (!plan.limits.mtp) return "none";
  if (!plan.model.draft_model) return "the MTP layer";
  return plan.model.draft_model->method == DraftMethod::kDSpark ? "DSPARK" : "EAGLE3";
}

cluster::SharedSettings cache_settings(const MemoryPlan& plan, const KvPools& kv) {
  cluster::SharedSettings settings;
  add_settings(settings, "model", plan.model);
  settings["Shoal's version"] = SHOAL_VERSION;
  settings["--page-size"] = std::to_string(plan.limits.page_size);
  for (const CachePool& pool : kv.pools) {
    if (pool.array.kind == PageKind::kCheckpoint || pool.holds_experts) continue;
    settings[fmt::format("the {}'s type (--kv-cache-dtype, --device)", pool.array.name)] =
        name_of(pool.array.type);
  }
  settings["the drafter (--speculative-algorithm)"] = drafter_of(plan);
  if (plan.limits.records_experts) settings["--enable-return-routed-experts"] = "on";
  return settings;
}

}  // namespace

Rank::Rank(const Invocation& call, const ModelConfig& model, int64_t number,
           const std::string& kv_interfaces, RankTies ties)
    : call_(call),
      number_(number),
      ties_(std::move(ties)),
      back_end_(back_end_of(call, number, ties_.is_late)),
      plan_(first_plan(call.options.plan, model, back_end_, number, ties_)),
      libraries_(libraries_in_effect(back_end_, plan_.workload, plan_.limits.page_size,
                                     plan_.limits.draft_tokens)) {
  keep_to_numa_nodes(call, number % call.options.plan.layout.node_ranks(), back_end_,
                     plan_.bytes.total() + plan_.host_tier.bytes);
  place_experts(call.options.balancing, plan_);
  if (number == 0) {
    for (const auto& [label, value] : describe_layout(plan_)) call.log.info("{}: {}", label, value);
    call.log.info("memory: {}", memory_summary(plan_));
    for (const std::string& warning : plan_.warnings) call.log.warn("{}", warning);
    for (const std::string& line : idle_library_flags(call.options.device, libraries_))
      call.log.warn("{}", line);
  }
  begin_bounded("checking its kernels");
  device_ = back_end_.open();
  if (number == 0) call.log.info("device: {}", device_->description());
  // Ranks that are threads share their device, but each must learn whether a library is sound.
  if (call.options.device.self_check && (number == 0 || !call.options.cluster.in_process ||
                                         libraries_.fa3 || libraries_.deep_gemm.any()))
    check_kernels();
  own_device_ = device_.get();
  if (plan_.split.offloads()) offload_experts();
  deadline_.reset();
  if (call.options.plan.role != Role::kWhole)
    kv_setup_ = set_up_kv_transfer(call, kv_interfaces, number, back_end_.hardware.gpu);
}

void Rank::begin_bounded(const std::string& doing) {
  ties_.phase(doing);
  const double seconds = stall_limit_seconds(call_.options, back_end_.name);
  deadline_.emplace(seconds, [=, this] { ties_.give_up(stalled(doing, seconds)); });
}

void Rank::judge(const conformance::Mismatches& found, const char* remedy) const {
  if (found.empty()) return;
  const auto worst = std::ranges::max_element(found, {}, &conformance::Mismatch::gross);
  const std::string text =
      fmt::format("the self-check of rank {} ({}) found {}", number_, device_->description(),
                  worst->gross ? "a wrong result" : "a result slightly past its tolerance");
  if (worst->gross) throw failure(fmt::format("{}: {}", text, worst->text), remedy);
  call_.log.warn("{}: {}; please report it", text, worst->text);
}

// Keeps the most libraries with which no result is wrong. Gives what is found then, or with none.
conformance::Mismatches Rank::drop_wrong_libraries(conformance::Mismatches found) {
  const auto wrong = std::ranges::find(found, true, &conformance::Mismatch::gross);
  if (wrong == found.end()) return found;
  const std::string text = wrong->text;
  const auto [fa3, deep_gemm] = libraries_;
  std::vector<KernelLibraries> fewer;
  if (fa3 && deep_gemm.any()) fewer = {{.fa3 = true}, {.deep_gemm = deep_gemm}};
  if (fa3 || deep_gemm.any()) fewer.emplace_back();
  for (const KernelLibraries& kept : fewer) {
    found = check::check_kernels(plan_, back_end_.open_with(kept));
    if (std::ranges::any_of(found, &conformance::Mismatch::gross)) continue;
    const auto warn = [&](const char* library, const char* ours) {
      call_.log.warn(
          "{} failed the self-check of rank {}, so Shoal's own {} serve: {}; please report it",
          library, number_, ours, text);
    };
    if (fa3 && !kept.fa3) warn("FlashAttention-3", "attention kernels");
    if (deep_gemm.any() && !kept.deep_gemm.any()) warn("DeepGEMM", "kernels");
    libraries_ = kept;
    device_ = back_end_.open_with(kept);
    break;
  }
  return found;
}

void Rank::check_kernels() {
  const auto started = std::chrono::steady_clock::now();
  judge(drop_wrong_libraries(check::check_kernels(plan_, back_end_.open())),
        "run `shoal check` on this machine, and report this message with its output; "
        "--skip-self-check starts without the check");
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
  if (number_ == 0)
    call_.log.info("self-check: kernels compared with the reference in {:.2f} s", took.count());
}

void Rank::offload_experts() {
  const double patience = host_round_seconds(call_.options);
  const check::OpenSplit open = [&](const ExpertSplit& split) {
    return back_end_.offload(back_end_.open_with(libraries_), split, 0, patience);
  };
  std::vector<FfnShape> shapes;
  for (const MoeWorkload& moe : plan_.workload.moe) {
    if (call_.options.device.self_check && plan_.split.applies_to(moe.experts))
      add_call(shapes, moe.experts);
  }
  for (const FfnShape& shape : shapes) {
    judge(check::check_offloading(shape, plan_.split, open),
          "run `shoal check` on this machine, and report this message with its output");
  }
  device_ = back_end_.offload(std::move(device_), plan_.split, plan_.host.total(), patience);
  if (number_ == 0) call_.log.info("with the host: {}", device_->description());
}

std::unique_ptr<Fabric> Rank::connect(Bootstrap& bootstrap, int64_t group_ranks) {
  begin_bounded("connecting to the other ranks");
  std::unique_ptr<Fabric> fabric = back_end_.connect(device(), bootstrap, group_ranks);
  deadline_.reset();
  return fabric;
}

// The exchanges run even unchecked, since a library takes its memory at a collective's first call.
void Rank::check_links(const Peers& peers) {
  const bool checks = call_.options.device.self_check;
  if (checks || back_end_.hardware.gpu) {
    const conformance::Mismatches found = check::check_exchanges(plan_, *device_, peers);
    if (checks)
      judge(found,
            "run `shoal check` with the same --nnodes and --dist-init-addr, and report this "
            "message with its output");
  }
  links_ = {fabrics_.any()->description(), ties_.transports()};
  if (peers.has_windows()) links_.low_latency = "kernels write to their peers";
  if (const auto& why = peers.why_no_windows()) {
    links_.low_latency = fmt::format(
        "sends and receives, inside the graph for up to {} tokens a rank and with no graph for "
        "more, because {}",
        peers.padded_tokens(), why->one_line());
    if (plan_.layout.rank == 0)
      call_.log.warn("the low-latency exchange is slower here: it uses {}", links_.low_latency);
  }
  if (number_ != 0) return;
  call_.log.info("ranks talk by {}{}{}", links_.library, links_.transports.empty() ? "" : ", over ",
                 fmt::join(links_.transports, ", "));
  if (std::ranges::count(links_.transports, "NET/Socket") > 0) {
    call_.log.warn(
        "NCCL reaches other nodes over TCP, not RDMA; `shoal check` says what is missing");
  }
}

MemoryPlan Rank::plan_with(PlanOptions options, int64_t allocated_bytes) const {
  if (plan_.limits.recurrent) options.slots = plan_.slots();
  options.offload.resident = plan_.resident_experts();
  BackEnd seen = back_end_;
  if (seen.free_bytes) {
    seen.hardware.library_bytes =
        std::max<int64_t>(seen.hardware.memory_bytes - seen.free_bytes() - allocated_bytes, 0);
  }
  MemoryPlan plan = plan_to_serve(options, plan_.model, seen, number_);
  plan.layout = plan_.layout;
  return plan;
}

void Rank::size_kv(MemoryPlan& plan, int64_t allocated_bytes) {
  PlanOptions options = call_.options.plan;
  if (back_end_.free_bytes) plan = plan_with(options, allocated_bytes);
  const int64_t pages = ties_.least_of(plan.kv_pages);
  options.window_pages = plan.window_pages > 0 ? ties_.least_of(plan.window_pages) : 0;
  options.checkpoints = plan.limits.recurrent ? ties_.least_of(plan.checkpoints) : 0;
  if (pages < plan.kv_pages || options.window_pages < plan.window_pages ||
      options.checkpoints < plan.checkpoints) {
    options.max_total_tokens = pages * plan.limits.page_size;
    plan = plan_with(options, allocated_bytes);
  }
  if (number_ == 0 && (back_end_.free_bytes || pages < plan_.kv_pages)) {
    call_.log.info("with what every rank has free, KV holds {} tokens: {}",
                   grouped(plan.kv_tokens()), memory_summary(plan));
    for (const std::string& warning : plan.warnings) {
      if (std::ranges::count(plan_.warnings, warning) == 0) call_.log.warn("{}", warning);
    }
  }
  plan_ = plan;
}

const Fingerprint& Rank::fingerprint(TensorSource& source) {
  if (!fingerprint_) fingerprint_ = fingerprint_of(plan_.model, plan_.limits.mtp, source);
  return *fingerprint_;
}

Executor& Rank::load(TensorSource& source, RankFabrics fabrics) {
  replace_fabrics(std::move(fabrics));
  std::optional<disk::PageFiles> page_files;
  if (plan_.host_tier.disk_bytes > 0) {
    page_files.emplace(call_.options.plan.tiers.disk_folder, plan_.host_tier.disk_bytes);
    if (number_ == 0)
      call_.log.info("the disk tier's files are in {}", page_files->folder().string());
  }
  if (call_.options.plan.role != Role::kWhole || page_files) fingerprint(source);
  StartUp start{.tries_weights = call_.options.device.self_check,
                .patience_seconds = stall_limit_seconds(call_.options, back_end_.name),
                .neighbours = fabrics_.neighbours()};
  if (call_.options.plan.memory_saver) {
    start.weights_in = Region::kWeights;
    // Other servers reach a KV port's pages by their physical addresses.
    if (call_.options.plan.role == Role::kWhole) start.caches_in = Region::kCache;
  }
  start.connected = [&](const Peers& peers) {
    if (fabrics_.any() != nullptr) check_links(peers);
    // What NCCL has taken may leave no room, which is better known before the weights are read.
    if (back_end_.free_bytes) plan_with(call_.options.plan, plan_.bytes.exchange);
    deadline_.reset();
    ties_.phase("loading weights");
  };
  start.progress = [&](int64_t bytes) {
    ties_.phase(fmt::format("loading weights: {} of {}", format_bytes(bytes),
                            format_bytes(plan_.bytes.weights)));
  };
  start.size_kv = [&](MemoryPlan& plan, int64_t allocated_bytes) {
    size_kv(plan, allocated_bytes);
    begin_bounded("warming up");
  };
  if (fabrics_.any() != nullptr) begin_bounded("trying its links to the other ranks");
  runner_.emplace(plan_, *device_, fabrics_.stage.get(), source, start);
  if (page_files) {
    runner_->open_disk(
        std::move(*page_files),
        cache_identity(call_.options.model, plan_, *fingerprint_, back_end_.name, *device_));
  }
  const int64_t on_host = plan_.split.offloads() ? host_bytes_of(*device_) : 0;
  SHOAL_CHECK(on_host == plan_.host.total(), "{} bytes of the host were allocated and {} planned",
              on_host, plan_.host.total());
  if (call_.options.plan.role != Role::kWhole) {
    port_.emplace(kv_setup_.port, transfer::pools_of(runner_->kv()));
    cache_settings_ = cache_settings(plan_, runner_->kv());
  }
  deadline_.reset();
  return *runner_;
}

void Rank::name_weights(const ModelOptions& options, std::optional<Fingerprint> fingerprint) {
  fingerprint_ = std::move(fingerprint);
  if (plan_.host_tier.disk_bytes == 0) return;
  runner_->rename_disk(cache_identity(options, plan_, *fingerprint_, back_end_.name, *device_));
}

void Rank::regroup(Layout layout, const std::function<std::unique_ptr<TensorSource>()>& open,
                   Bootstrap& bootstrap, const std::function<bool()>& is_halted) {
  abort();
  runner_->leave();
  replace_fabrics({});
  runner_->adopt(std::move(layout), [&](const std::vector<TensorUse>& uses) {
    try {
      std::unique_ptr<TensorSource> source = open();
      require_unchanged(source->fingerprint(uses), *fingerprint_);
      return source;
    } catch (const Error& error) {
      throw failure(fmt::format("cannot read the lost ranks' experts: {}", error.what()),
                    kChangedWeightsRemedy);
    }
  });
  replace_fabrics({back_end_.connect(device(), bootstrap, plan_.layout.attention_tp)});
  if (is_halted()) abort();
  runner_->join(*fabrics_.stage);
}

// The old ones are destroyed with no lock held, since the heartbeats' thread takes that.
void Rank::replace_fabrics(RankFabrics fabrics) {
  const std::scoped_lock lock(fabric_mutex_);
  std::swap(fabrics_, fabrics);
}

void Rank::abort() {
  const std::scoped_lock lock(fabric_mutex_);
  fabrics_.abort();
}

double Rank::seconds_waited() const {
  const std::scoped_lock lock(fabric_mutex_);
  return fabrics_.stage ? fabrics_.stage->seconds_waited() : 0;
}

RankReport Rank::report() const {
  if (!port_) return {plan_, back_end_.name, libraries_, links_, {}, {}, {}, {}};
  return {plan_,
          back_end_.name,
          libraries_,
          links_,
          port_->remote_pools(),
          cache_settings_,
          plan_.layout.rank == 0 && plan_.layout.is_first_stage() ? *fingerprint_ : Fingerprint(),
          kv_setup_.transports};
}

transfer::KvPort& Rank::port() {
  if (!port_)
    throw failure("the leader asked for a KV transfer, and there is no --disaggregation-mode");
  return *port_;
}

void Rank::set_profiling(bool on) { back_end_.set_profiling(device(), on); }

double stall_limit_seconds(const Options& options, const std::string& device) {
  return step_limit_seconds(options, device) + options.cluster.silence_seconds;
}

Error stalled(const std::string& doing, double seconds) {
  return failure(fmt::format("{} did not end in {:g} s", doing, seconds),
                 "`shoal check` tries the devices and their links; if they are only slow, raise "
                 "--watchdog-timeout");
}

void place_experts(const BalancingOptions& options, MemoryPlan& plan) {
  if (!options.first_placement) return;
  const ModelConfig& model = plan.model;
  if (!model.moe)
    throw invalid("this model has no experts to place", "drop --init-expert-location");
  const balance::Record record = balance::read_record(*options.first_placement);
  std::vector<balance::Placement>& placements = plan.layout.placements;
  placements = balance::initial_placements(record, model.layer_count(), model.moe->experts,
                                           topology_of(model, plan.layout), options.algorithm);
  if (!plan.split.offloads()) return;
  for (size_t layer = 0; layer < record.logical_count.size(); ++layer) {
    placements[layer] = balance::busiest_first(record.logical_count[layer], placements[layer],
                                               plan.layout.expert_groups);
  }
}

std::unique_ptr<TensorSource> open_weights(const ModelOptions& options, const ModelFiles& files,
                                           const ModelConfig& model, Bootstrap* node,
                                           Range beside) {
  if (options.load_format == "dummy") return dummy_source();
  const std::vector<int32_t> classes = files.token_classes(model);
  const auto open = [&](const std::filesystem::path& folder, const auto& config) {
    return checkpoint_source(folder, config.quantization,
                             {.parallel_reads = options.parallel_reads,
                              .node = node,
                              .aliases = config.names.aliases,
                              .token_classes = classes,
                              .node_rank = beside.first,
                              .node_ranks = beside.count});
  };
  std::unique_ptr<TensorSource> source = open(files.model_folder(), model);
  if (!model.draft_model || model.draft_model->is_bundled) return source;
  return with_draft_model(std::move(source), open(files.draft_folder(), *model.draft_model));
}

}  // namespace shoal
