#include "cluster/launch/member_rank.h"

#include <spdlog/logger.h>

#include <thread>

#include "base/machine.h"
#include "base/stop_signals.h"
#include "cluster/control/remote_steps.h"
#include "cluster/diagnosis/check_rank.h"
#include "cluster/rank/meeting.h"
#include "cluster/rank/rank_weights.h"
#include "cluster/rank/shared_settings.h"
#include "model/parallel/regrouping.h"

namespace shoal {
namespace {

using cluster::SharedSettings;

// What a serving rank does beside its steps: a KV transfer, switching its profiling, or work on its
// weights.
using RankCall = std::variant<transfer::Pull, bool, WeightOrder>;

void agree(Bootstrap& everyone, const SharedSettings& settings) {
  const auto first = wire::decode<SharedSettings>(everyone.all_gather(wire::encode(settings))[0]);
  if (const std::string found = cluster::differences(settings, first, "rank 0"); !found.empty()) {
    throw invalid(found, "give every node the same checkpoint, and the same kind of device");
  }
}

void agree_on_weights(Bootstrap& everyone, const Fingerprint& own, bool is_late,
                      const WeightSet& served) {
  const std::string sent = everyone.rank() == 0 ? wire::encode(own.checksums) : "";
  const auto first = wire::decode<std::vector<uint32_t>>(everyone.all_gather(sent)[0]);
  const std::string found =
      served.number > 0
          ? differing_tensors(own, served.checksums, "rank 0 at the last update")
          : differing_tensors(own, first, is_late ? "rank 0 when the server started" : "rank 0");
  if (!found.empty())
    throw invalid(found, is_late ? kChangedWeightsRemedy : "give every node the same checkpoint");
}

// Only a rank that starts late can have less than the least.
int64_t least_of(Bootstrap& everyone, int64_t value) {
  int64_t least = INT64_MAX;
  for (const std::string& bytes : everyone.all_gather(wire::encode(value))) {
    least = std::min(least, wire::decode<int64_t>(bytes));
  }
  if (value >= least) return least;
  throw failure(
      fmt::format("it has room for {} cache pages, or experts, where the other ranks have {}",
                  value, least),
      "free its device's memory, or start the whole server again");
}

// Reports what `work` throws.
void guarded(cluster::Member& member, const std::function<void()>& work) {
  using cluster::Evidence;
  const auto report = [&](Evidence evidence, const Error& error) {
    member.send(cluster::Fault{evidence, std::nullopt, error.kind(), error.one_line()});
  };
  try {
    work();
  } catch (const PeerLost& error) {
    report(Evidence::kLostPeer, error);
  } catch (const Error& error) {
    report(Evidence::kOwnError, error);
  } catch (const std::exception& error) {
    report(Evidence::kOwnError, failure(error.what()));
  }
}

// A job's manager signals every process, and the server needs its ranks to finish its requests.
std::jthread pass_on_stop_signals(cluster::Member& member) {
  return std::jthread([&member](const std::stop_token& stop) {
    for (const StopSignals signals; !stop.stop_requested();) {
      if (const int signal = signals.poll()) member.send(cluster::Leaving{signal == SIGINT});
    }
  });
}

RankTies ties_of(const RankLaunchArgs& args, cluster::Member& member, Bootstrap& everyone) {
  RankTies ties;
  ties.phase = [&member](const std::string& doing) { member.send(cluster::Phase{doing}); };
  // Ranks stall together, so a fault that one of them knows of comes first.
  ties.give_up = [&member](const Error& error) {
    member.send(
        cluster::Fault{cluster::Evidence::kLostPeer, std::nullopt, error.kind(), error.one_line()});
  };
  ties.least_of = [&everyone](int64_t value) { return least_of(everyone, value); };
  if (args.nccl_log != nullptr)
    ties.transports = [log = args.nccl_log] { return log->transports(); };
  return ties;
}

void obey(RankWeights& weights, cluster::Member& member, const cluster::RankCall& asked) {
  const auto order = std::get<WeightOrder>(wire::decode<RankCall>(asked.bytes));
  const WeightAnswer answer = weights.obey(order);
  const auto* load = std::get_if<LoadWeights>(&order);
  if (answer.problem && load != nullptr && load->must_succeed) throw failure(*answer.problem);
  member.send(cluster::RankCall{asked.number, wire::encode(answer)});
}

void run_call(Rank& rank, RankWeights& weights, std::jthread& checker, cluster::Member& member,
              const cluster::RankCall& asked) {
  const auto answer = [&member, number = asked.number](std::string problem) {
    member.send(cluster::RankCall{number, std::move(problem)});
  };
  auto rank_call = wire::decode<RankCall>(asked.bytes);
  if (auto* pull = std::get_if<transfer::Pull>(&rank_call))
    return rank.port().pull(std::move(*pull), answer);
  if (std::holds_alternative<WeightOrder>(rank_call)) {
    checker = std::jthread([&weights, &member, asked] { obey(weights, member, asked); });
    return;
  }
  try {
    rank.set_profiling(std::get<bool>(rank_call));
    answer({});
  } catch (const Error& error) {
    answer(error.one_line());
  }
}

// Runs steps and obeys orders until the server stops.
void serve(Rank& rank, Executor& executor, cluster::Member& member, int64_t number,
           RankWeights& weights) {
  const MemoryPlan& plan = rank.plan();
  const cluster::StepBounds bounds{plan.model.vocab, plan.longest_request(), plan.limits.requests,
                                   plan.limits.tokens, plan.limits.draft_tokens - 1};
  // Requests go on after a call that waited for the steps, and start afresh after a halt.
  std::optional<cluster::StepReceiver> receiver(std::in_place, bounds);
  int64_t epoch = 0;
  std::jthread checker;
  // Once it is halted, whatever waited for a peer or for the leader throws, and that is no news.
  const auto guard = [&](const std::function<void()>& work) {
    guarded(member, [&] {
      try {
        work();
      } catch (const std::exception&) {
        if (!member.is_halted(epoch)) throw;
      }
    });
  };
  while (
      std::optional<cluster::Message> order = cluster::run_steps(
          member, executor, *receiver, plan.layout.attention_rank() == 0,
          [&](const cluster::RankCall& asked) { run_call(rank, weights, checker, member, asked); },
          guard)) {
    if (const auto* asked = std::get_if<cluster::RankCall>(&*order)) {
      guarded(member, [&] { obey(weights, member, *asked); });
      continue;
    }
    receiver.emplace(bounds);
    if (const auto* halt = std::get_if<cluster::Halt>(&*order)) {
      member.send(cluster::Obeyed{halt->epoch, rank.held_experts()});
      continue;
    }
    auto& regroup = std::get<cluster::Regroup>(*order);
    epoch = regroup.epoch;
    guard([&] {
      Meeting meeting(member, regroup, number);
      Layout layout = regrouped(plan.layout, regroup.ranks);
      layout.rank = meeting.rank();
      layout.placements = std::move(regroup.placements);
      rank.regroup(
          std::move(layout), [&] { return weights.open(); }, meeting,
          [&] { return member.is_halted(epoch); });
      member.send(cluster::Obeyed{epoch});
    });
  }
}

RankFabrics connect(Rank& rank, cluster::Member& member, const RankLaunchArgs& args) {
  const Layout& layout = rank.plan().layout;
  if (args.threads != nullptr)
    return args.threads->fabrics(layout.stage, layout.rank, rank.device());
  const int64_t number = args.number;
  Meeting stage(member, {number - layout.rank, layout.ranks}, number);
  Meeting previous(member, number - layout.ranks, number, number);
  Meeting next(member, number, number + layout.ranks, number);
  RankFabrics fabrics;
  if (layout.ranks > 1) fabrics.stage = rank.connect(stage, layout.attention_tp);
  if (!layout.is_first_stage()) fabrics.previous = rank.connect(previous, 1);
  if (!layout.is_last_stage()) fabrics.next = rank.connect(next, 1);
  return fabrics;
}

void serve_as_rank(const Invocation& call, const RankLaunchArgs& args, cluster::Member& member,
                   Bootstrap& everyone, bool is_late, const WeightSet& served = {}) {
  RankTies ties = ties_of(args, member, everyone);
  ties.is_late = is_late;
  const ShowPhase& phase = ties.phase;
  phase("planning");
  const ModelFiles files(call.options.model, call.environment);
  const ModelConfig model = files.config();
  SharedSettings settings;
  add_settings(settings, "model", model);
  agree(everyone, settings);

  Rank rank(call, model, args.number, args.kv_interfaces, ties);
  const MemoryPlan& plan = rank.plan();
  settings = {{"the device", rank.device_name()}};
  add_settings(settings, "limits", plan.limits);
  add_settings(settings, "--init-expert-location", plan.layout.placements);
  agree(everyone, settings);

  phase("fetching weights");
  const int64_t node_ranks = call.options.plan.layout.node_ranks();
  // Ranks of a node read together, unless their stages want different tensors.
  const int64_t readers =
      plan.layout.stages > 1 ? std::min(node_ranks, plan.layout.ranks) : node_ranks;
  Meeting node(member, {args.number - args.number % readers, readers}, args.number);
  SeenFiles seen(call.options.model, call.environment);
  std::unique_ptr<TensorSource> source =
      open_weights(call.options.model, files, model, is_late ? nullptr : &node);
  if (node_ranks < everyone.ranks() || can_recover(call.options)) {
    phase("comparing weights");
    agree_on_weights(everyone, rank.fingerprint(*source), is_late, served);
  } else {
    everyone.all_gather({});  // The ranks connect under a deadline, which no download may use up.
  }

  const bool waits_to_regroup = is_late && plan.layout.regroups;
  Executor& executor =
      rank.load(*source, waits_to_regroup ? RankFabrics{} : connect(rank, member, args));
  source.reset();
  RankWeights weights(rank, call, {node.rank(), node.ranks()}, served.number, std::move(seen));

  phase(cluster::kServing);
  member.set_hooks({[&] { rank.abort(); }, [&] { return rank.seconds_waited(); }});
  member.send(cluster::Ready{wire::encode(rank.report())});
  guarded(member, [&] { serve(rank, executor, member, args.number, weights); });
  member.await_stop();
  member.set_hooks({});
}

}  // namespace

void run_member_rank(const Invocation& call, const RankLaunchArgs& args) {
  // A process may be deep in a step or a collective, and has nothing to save.
  cluster::Member member(args.leader, args.rules, args.rules.longest_silence,
                         {true, args.number, host_name()}, [&](const cluster::Stop& stop) {
                           if (args.threads == nullptr) exit_at_once(stop.first_cause ? 1 : 0);
                         });
  std::jthread signal_thread;
  if (args.threads == nullptr && call.command == "serve")
    signal_thread = pass_on_stop_signals(member);
  const int64_t ranks = call.options.plan.layout.world_size();
  Meeting everyone(member, {0, ranks}, args.number, /*is_kept=*/call.command == "serve");
  guarded(member, [&] {
    if (call.command == "check")
      return check_as_rank(call, member, everyone, ties_of(args, member, everyone));
    cluster::Admitted admitted = member.await_admission();
    if (!admitted.is_late) return serve_as_rank(call, args, member, everyone, false);
    PastMeeting past(std::move(admitted.kept), ranks, args.number);
    const WeightSet served =
        admitted.weights.empty() ? WeightSet() : wire::decode<WeightSet>(admitted.weights);
    Options options = call.options;
    options.model = options_for(served, options.model);
    serve_as_rank({call.flags, options, call.environment, call.log, call.command, call.secret},
                  args, member, past, true, served);
  });
  // Leaving at once would make the other ranks fail too, and their errors might be taken for the
  // cause.
  member.await_stop();
}

// A thread cannot be ended and started again.
bool can_recover(const Options& options) {
  const LayoutOptions& layout = options.plan.layout;
  return !options.cluster.in_process &&
         (layout.lost_ranks || layout.world_size() > layout.replica_ranks());
}

RankReport decode_rank_report(std::string_view bytes) { return wire::decode<RankReport>(bytes); }

std::string encode_pull(const transfer::Pull& pull) { return wire::encode(RankCall(pull)); }
std::string encode_profiling(bool on) { return wire::encode(RankCall(on)); }
std::string encode_order(const WeightOrder& order) { return wire::encode(RankCall(order)); }

}  // namespace shoal
