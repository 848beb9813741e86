#include "cluster/control/leader.h"

#include <fmt/ranges.h>
#include <spdlog/logger.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/arithmetic.h"

namespace shoal::cluster {
namespace {

using namespace std::chrono_literals;

// One death sets off many reports, in any order. They are heard out for this long.
constexpr auto kHearing = 250ms;
constexpr auto kLogPeriod = 3s;
constexpr Seconds kNotablySilent{1};
constexpr Seconds kPollPeriod{1};
constexpr int64_t kRanksPerThread = 8;

std::string name_nodes(const std::vector<int64_t>& nodes) {
  return fmt::format("node{} {}", nodes.size() > 1 ? "s" : "", fmt::join(nodes, ", "));
}

}  // namespace

Leader::Leader(LeaderOptions options, spdlog::logger& log)
    : options_(std::move(options)),
      log_(log),
      nodes_(options_.nodes),
      ranks_(options_.ranks),
      replicas_(options_.replicas),
      health_(options_.ranks),
      links_(options_.rules,
             {.message =
                  [this](Link link, std::string_view bytes) {
                    Message message = decode_message(bytes);
                    const std::scoped_lock lock(mutex_);
                    receive(link, std::move(message));
                  },
              .lost =
                  [this](Link link, const ControlLinks::Loss& loss) {
                    const std::scoped_lock lock(mutex_);
                    lose(link, loss);
                  }},
             ceil_div(options_.ranks, kRanksPerThread)),
      port_(links_.listen(
          options_.on_every_interface ? Address{"::", options_.address.port} : options_.address,
          "give --dist-init-addr an address of node 0, with a free port")) {
  if (options_.nodes == 1) return;
  log_.info("waiting at {} for {} more nodes", options_.address.text(), options_.nodes - 1);
}

// Members' messages

void Leader::receive(Link link, Message message) {
  if (!senders_.contains(link)) {
    if (const auto* hello = std::get_if<Hello>(&message)) admit(link, *hello);
    return;
  }
  const Sender sender = senders_.at(link);
  MemberState& member = (sender.is_rank ? ranks_ : nodes_)[sender.number];
  if (auto* result = std::get_if<StepResult>(&message)) {
    if (member.line) member.line->add_result(stage_of(sender.number), std::move(*result));
  } else if (const auto* disk = std::get_if<DiskReports>(&message)) {
    if (member.line) member.line->add_disk_reports(disk->reports);
  } else if (auto* answer = std::get_if<RankCall>(&message)) {
    if (const auto asked = calls_.extract(answer->number))
      asked.mapped().on_answer(std::move(answer->bytes));
  } else if (auto* phase = std::get_if<Phase>(&message)) {
    member.phase = std::move(phase->doing);
  } else if (auto* part = std::get_if<Gather>(&message); part != nullptr && sender.is_rank) {
    gather(sender.number, std::move(*part));
  } else if (auto* ready = std::get_if<Ready>(&message)) {
    member.report = std::move(ready->report);
    if (roster_ && sender.is_rank && roster_->note_ready(sender.number))
      change_of(sender.number / replica_ranks());
    changed_.notify_all();
  } else if (auto* obeyed = std::get_if<Obeyed>(&message); obeyed != nullptr && sender.is_rank) {
    const ReplicaState& replica = replicas_[sender.number / replica_ranks()];
    if (obeyed->epoch != replica.epoch || replica.is_interrupted) return;
    member.obeyed = std::move(*obeyed);
    member.is_halting = false;
    changed_.notify_all();
  } else if (const auto* waited = std::get_if<Waited>(&message);
             waited != nullptr && sender.is_rank) {
    take_waited(sender.number, waited->seconds);
  } else if (const auto* fault = std::get_if<Fault>(&message)) {
    const int64_t rank = fault->rank.value_or(0);
    if (rank < 0 || rank >= options_.ranks) throw failure("it reported a rank that is not there");
    note(fault->rank ? Sender{true, rank} : sender, fault->evidence, fault->kind, fault->cause);
  } else if (const auto* request = std::get_if<Leaving>(&message)) {
    take_leaving(sender, *request);
  } else {
    throw failure("it sent a message that only the leader sends");
  }
}

void Leader::admit(Link link, const Hello& hello) {
  std::vector<MemberState>& members = hello.is_rank ? ranks_ : nodes_;
  const bool in_range = hello.number >= 0 && hello.number < std::ssize(members);
  const std::string differing =
      hello.is_rank ? "" : differences(hello.settings, options_.settings, "node 0");
  if (stop_) {
    links_.send(link, encode_message(*stop_));
    return;
  }
  const bool is_taken = in_range && members[hello.number].link;
  if (!in_range || is_taken || (roster_ && !differing.empty())) {
    // The server is not at fault, and may be serving, so only the newcomer is turned away.
    const std::string refusal = fmt::format(
        "node {} (host {:.100}) is refused: {}", hello.number, hello.host,
        is_taken ? fmt::format("host {} has that --node-rank", members[hello.number].host)
                 : differing);
    log_.warn("{}", refusal);
    links_.send(link, encode_message(Stop{ErrorKind::kInvalid, refusal}));
    return;
  }
  const Sender sender = senders_[link] = {hello.is_rank, hello.number};
  members[hello.number].link = link;
  members[hello.number].host = hello.host;
  if (!hello.is_rank) return admit_node(sender, differing);
  tell(members[hello.number], roster_ ? Admitted{true, kept_gathers_, weights_} : Admitted{});
}

void Leader::admit_node(Sender node, const std::string& differing) {
  if (!differing.empty()) {
    note(node, Evidence::kOwnError, ErrorKind::kInvalid,
         differing + "; give every node the same command, but for --node-rank");
    return;
  }
  const MemberState& member = nodes_[node.number];
  if (node.number > 0) log_.info("node {} (host {}) has joined", node.number, member.host);
  if (node.number > 0 || reached_at_.empty()) reached_at_ = links_.state(*member.link).local_host;
  tell(member, Welcome{options_.http_port});
  if (roster_) {
    for (MemberState& rank : std::span(ranks_).subspan(node.number * node_ranks(), node_ranks()))
      rank.started_at = Clock::now();
    tell(member, Assembled{});
    if (announced_) tell(member, Phase{*announced_});
  } else if (missing_nodes().empty() && reports_.empty()) {
    for (MemberState& rank : ranks_) rank.started_at = Clock::now();
    tell_nodes(Assembled{});
  }
}

void Leader::gather(int64_t rank, Gather part) {
  if (part.first < 0 || rank < part.first || part.count > options_.ranks - part.first ||
      rank >= part.first + part.count || part.stride < 1 || part.stride > part.count ||
      (rank - part.first) % part.stride != 0) {
    throw failure("it joined a gather that it is not part of");
  }
  const int64_t replica = rank / replica_ranks();
  if (part.epoch != 0 &&
      (part.epoch != replicas_[replica].epoch || replicas_[replica].is_interrupted)) {
    return;
  }
  const Gather& mine = ranks_[rank].gather.emplace(std::move(part));
  std::vector<MemberState*> team;
  for (int64_t other = mine.first; other < mine.first + mine.count; other += mine.stride) {
    if (mine.epoch != 0 && !roster_->is_serving(other)) continue;
    const std::optional<Gather>& theirs = team.emplace_back(&ranks_[other])->gather;
    if (!theirs || std::tie(theirs->first, theirs->count, theirs->stride, theirs->epoch) !=
                       std::tie(mine.first, mine.count, mine.stride, mine.epoch)) {
      return;
    }
  }
  const bool is_kept = mine.is_kept;
  Gathered all;
  for (MemberState* member : team)
    all.parts.push_back(std::exchange(member->gather, std::nullopt)->bytes);
  if (is_kept) kept_gathers_.push_back(all);
  const std::string bytes = encode_message(std::move(all));
  for (const MemberState* member : team) links_.send(*member->link, bytes);
}

// Faults

void Leader::lose(Link link, const ControlLinks::Loss& loss) {
  if (senders_.contains(link)) {
    const Sender sender = senders_.at(link);
    note(sender, sender.is_rank ? Evidence::kLostRank : Evidence::kLostNode, ErrorKind::kFailed,
         loss.how);
  } else if (!loss.was_trusted) {
    log_.warn("dropped a stranger at {}: {}", links_.state(link).remote_host, loss.how);
  }
}

void Leader::note(Sender subject, Evidence evidence, ErrorKind kind, const std::string& cause) {
  const Range ranks = subject.is_rank ? Range{subject.number, 1}
                                      : Range{subject.number * node_ranks(), node_ranks()};
  const MemberState& rank = ranks_[ranks.first];
  const bool is_old_news = (evidence == Evidence::kLostPeer && rank.is_halting) ||
                           (subject.is_rank && Clock::now() < rank.started_at);
  if (stop_ || is_old_news) return;
  if (reports_.empty()) first_report_at_ = Clock::now();
  const std::string& host = nodes_[ranks.first / node_ranks()].host;
  const std::string whom =
      subject.is_rank ? fmt::format("rank {}", ranks.first)
                      : fmt::format("node {}, which has rank {}", subject.number, ranks.first);
  const Report report{ranks,
                      !subject.is_rank && subject.number == 0,
                      {.evidence = evidence,
                       .kind = kind,
                       .cause = fmt::format("{} (host {}, {}): {}", whom,
                                            host.empty() ? "unknown" : host, rank.phase, cause)}};
  // The nearest evidence comes first, and among equals the earliest.
  reports_.insert(std::ranges::upper_bound(reports_, evidence, {},
                                           [](const Report& one) { return one.fault.evidence; }),
                  report);
  if (!roster_ || subject.is_rank || report.is_of_leader) return;
  tell(nodes_[subject.number], Stop{kind, report.fault.cause});
  forget(nodes_[subject.number]);
}

// A node may still be pulling its image. A rank that has not connected cannot beat, so its silence
// counts from when its node started it.
void Leader::check_arrivals() {
  const std::vector<int64_t> missing = missing_nodes();
  if (!missing.empty() && !roster_) {
    if (Clock::now() - began_at_ < options_.arrival) return;
    note({false, missing[0]}, Evidence::kLostNode, ErrorKind::kFailed,
         fmt::format("{} did not reach {} in {:g} s; start every node, or raise "
                     "--dist-arrival-timeout",
                     name_nodes(missing), options_.address.text(), options_.arrival.count()));
    return;
  }
  const Seconds limit = options_.rules.longest_silence;
  for (int64_t rank = 0; rank < options_.ranks; ++rank) {
    if (ranks_[rank].link || !nodes_[rank / node_ranks()].link) continue;
    if (Clock::now() - ranks_[rank].started_at < limit) continue;
    note({true, rank}, Evidence::kLostRank, ErrorKind::kFailed,
         fmt::format("it did not reach the leader in {:g} s (--dist-timeout)", limit.count()));
  }
}

void Leader::blame(int64_t first, int64_t count, const Error& error) {
  const std::scoped_lock lock(mutex_);
  const auto silence = [&](int64_t rank) {
    if (!ranks_[rank].line) return Seconds(0);
    return std::max(kNotablySilent, links_.state(*ranks_[rank].link).silent_for);
  };
  const int64_t rank = std::ranges::max(std::views::iota(first, first + count), {}, silence);
  if (ranks_[rank].line) note({true, rank}, Evidence::kLostPeer, error.kind(), error.one_line());
}

std::optional<Error> Leader::watch() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (!stop_ && reports_.empty()) check_arrivals();
  if (!stop_ && !announced_) {
    tell_nodes(Phase{phase_now()});
    if (now - logged_at_ > kLogPeriod) {
      log_.info("{}", phase_now());
      logged_at_ = now;
    }
  }
  if (!stop_ && announced_ && now - polled_at_ > kPollPeriod) {
    for (int64_t replica = 0; replica < options_.replicas; ++replica) {
      for (int64_t stage = 0; stage < options_.stages; ++stage)
        find_straggler(replica, stage, now - polled_at_);
    }
    polled_at_ = now;
  }
  if (!stop_ && roster_) log_late_ranks();
  if (!stop_ && !leaving_nodes_.empty()) let_nodes_leave();
  if (!stop_ && !reports_.empty() && now - first_report_at_ > kHearing) {
    if (const std::optional<std::string> why_not = outlive()) {
      const Fault& first = reports_[0].fault;
      stop_ = {roster_ ? ErrorKind::kFailed : first.kind, first.cause + *why_not};
      for (const auto& [link, sender] : senders_) links_.send(link, encode_message(*stop_));
    }
  }
  if (!stop_ || !stop_->first_cause) return std::nullopt;
  return Error(stop_->kind, *stop_->first_cause);
}

void Leader::stop() {
  const std::scoped_lock lock(mutex_);
  if (stop_) return;
  stop_.emplace();
  for (const MemberState& rank : ranks_) {
    if (rank.line) rank.line->close();  // An idle group may still be owed its last step.
  }
  for (const auto& [link, sender] : senders_) links_.send(link, encode_message(*stop_));
}

// Progress

std::vector<int64_t> Leader::missing_nodes() const {
  std::vector<int64_t> missing;
  for (int64_t node = 0; node < options_.nodes; ++node) {
    if (!nodes_[node].link) missing.push_back(node);
  }
  return missing;
}

std::string Leader::phase_now() const {
  if (const auto missing = missing_nodes(); !missing.empty()) {
    return "waiting for " + name_nodes(missing);
  }
  const auto busy = std::ranges::find_if(
      ranks_, [](const MemberState& member) { return !member.gather && !member.report; });
  if (busy == ranks_.end()) return "starting";
  return fmt::format("waiting for rank {}, which is {}", busy - ranks_.begin(), busy->phase);
}

std::string Leader::phase() const {
  const std::scoped_lock lock(mutex_);
  return phase_now();
}

std::string Leader::reached_at() const {
  const std::scoped_lock lock(mutex_);
  return reached_at_;
}

std::optional<Leaving> Leader::leaving() const {
  const std::scoped_lock lock(mutex_);
  return leaving_;
}

std::vector<std::string> Leader::await_ranks() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return std::ranges::all_of(ranks_,
                               [](const MemberState& member) { return member.report.has_value(); });
  });
  std::vector<std::string> reports(ranks_.size());
  std::ranges::transform(ranks_, reports.begin(),
                         [](const MemberState& member) { return *member.report; });
  return reports;
}

void Leader::announce(const std::string& phase) {
  const std::scoped_lock lock(mutex_);
  announced_ = phase;
  tell_nodes(Phase{phase});
}

void Leader::tell_nodes(const Message& message) {
  for (const MemberState& node : nodes_) tell(node, message);
}

void Leader::tell(const MemberState& member, const Message& message) {
  if (member.link) links_.send(*member.link, encode_message(message));
}

std::vector<int64_t> Leader::serving(int64_t replica) const {
  if (roster_) return roster_->serving(replica);
  std::vector<int64_t> ranks(replica_ranks());
  std::iota(ranks.begin(), ranks.end(), replica * replica_ranks());
  return ranks;
}

// Work for ranks

void Leader::ask(int64_t rank, std::string rank_call, std::function<void(std::string)> on_answer,
                 bool after_steps) {
  const std::scoped_lock lock(mutex_);
  if (roster_ && !roster_->is_serving(rank)) return on_answer(kRankIsLost);
  calls_[++calls_made_] = {rank, std::move(on_answer)};
  tell(ranks_[rank], RankCall{calls_made_, std::move(rank_call), after_steps});
}

void Leader::tell_late_ranks(std::string weights) {
  const std::scoped_lock lock(mutex_);
  weights_ = std::move(weights);
}

bool Leader::is_settled() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(std::views::iota(int64_t{0}, options_.replicas), [&](int64_t replica) {
    return replicas_[replica].is_open || serving(replica).empty();
  });
}

std::shared_ptr<StepLine> Leader::line_to(Range ranks) {
  const std::scoped_lock lock(mutex_);
  if (ranks_[ranks.first].line) return ranks_[ranks.first].line;
  if (stop_ || !replicas_[ranks.first / replica_ranks()].is_open) {
    auto closed = std::make_shared<StepLine>(links_, std::vector<Link>(), options_.stages);
    closed->close();
    return closed;
  }
  std::vector<MemberState*> group;
  std::vector<Link> links;
  for (int64_t stage = 0; stage < options_.stages; ++stage) {
    for (MemberState& member :
         std::span(ranks_).subspan(ranks.first + stage * stage_ranks(), ranks.count))
      links.push_back(*group.emplace_back(&member)->link);
  }
  const auto line = std::make_shared<StepLine>(links_, std::move(links), options_.stages);
  for (MemberState* member : group) member->line = line;
  return line;
}

}  // namespace shoal::cluster
