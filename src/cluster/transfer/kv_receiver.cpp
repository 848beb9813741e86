// A decode server's KV transfer. It calls the prefill servers that requests name, and has its ranks
// read the pages that those announce.

#include <spdlog/logger.h>

#include <algorithm>
#include <deque>

#include "cluster/transfer/endpoints.h"

namespace shoal::transfer {
namespace {

constexpr size_t kMaxPeers = 1024;
// Clients choose the hosts, and each dial has a thread or a socket until its peer proves the
// secret.
constexpr int64_t kMaxDials = 32;

class KvReceiver final : public TransferEndpoint {
 public:
  KvReceiver(EndpointOptions endpoint, DecodeOptions own, KvTransferListener& engine,
             spdlog::logger& logger)
      : TransferEndpoint(std::move(endpoint), engine, logger), own_(std::move(own)) {
    begin();
  }
  ~KvReceiver() override { stop(); }

  void open(RequestId id, const BootstrapInfo& bootstrap, const Request& request) override {
    const Transfer transfer{.peer = cluster::Address{bootstrap.host, bootstrap.port}.text(),
                            .room = bootstrap.room,
                            .tokens = request.sampling.max_new_tokens > 0 ? 1U : 0U,
                            .scored = request.logprobs.has_value()};
    post([this, id, bootstrap, transfer, digest = digest_of(request)] {
      if (!peers_.contains(transfer.peer) && peers_.size() == kMaxPeers) {
        refuse(id,
               invalid_field("bootstrap_host",
                             fmt::format("is past the limit of {} prefill servers", kMaxPeers)));
        return;
      }
      const auto [found, is_new] = peers_.try_emplace(transfer.peer);
      Peer& peer = found->second;
      if (is_new) {
        peer.address = {bootstrap.host, bootstrap.port};
        peer.named_at = Clock::now();
        undialled_.push_back(transfer.peer);
      }
      if (!peer.requests.emplace(transfer.room, id).second) {
        refuse(id, invalid_field("bootstrap_room", "is in use by another request"));
        return;
      }
      transfers_[id] = transfer;
      change_status([](KvTransferStatus& status) { ++status.waiting; });
      tell(peer, Expect{transfer.room, digest});
      if (!peer.refusal.empty()) abandon(id, peer.refusal);
      dial_next();
    });
  }

  void pin(RequestId id, int64_t group, PageLists pages) override {
    post([this, id, group, pages = std::move(pages)] {
      if (!transfers_.contains(id)) return;
      Transfer& transfer = transfers_.at(id);
      transfer.group = group;
      transfer.pages = pages;
      change_status([](KvTransferStatus& status) {
        --status.waiting;
        ++status.moving;
      });
      tell(peers_.at(transfer.peer), Want{transfer.room});
    });
  }

  void close(RequestId id, const Finish& why) override {
    post([this, id, why] { abandon(id, why); });
  }

 private:
  struct Transfer {
    std::string peer;
    Room room;
    size_t tokens = 0;  // That its commit must have.
    bool scored = false;
    int64_t group = 0;
    PageLists pages;
    int64_t announced = 0;  // Of its full pages.
    int64_t pulls = 0;      // That ranks have not answered.
    bool ended = false;     // It is only waiting for those.
    int64_t bytes = 0;
    Clock::time_point pulling_since;
    Clock::duration pulling{};
  };

  struct Peer {
    cluster::Address address;
    Clock::time_point named_at;
    bool dialling = false;  // From the look-up to its first message.
    std::optional<Link> link;
    std::vector<TransferMessage> unsent;  // Until there is a link.
    std::string refusal;
    Offer offer;
    std::map<Room, RequestId> requests;
    std::jthread dialler;
  };

  void refuse(RequestId id, const Error& error) {
    host.drop(id, failed(error));
    host.give_back(id);
  }

  void dial_next() {
    while (!undialled_.empty() && dials_ < kMaxDials) {
      const std::string name = next_undialled();
      Peer& peer = peers_.at(name);
      if (peer.requests.empty()) {
        peers_.erase(name);
        continue;
      }
      peer.dialling = true;
      ++dials_;
      peer.dialler = std::jthread([this, name, address = peer.address] {
        Link link = 0;
        const std::string problem =
            links.dial(address, options.rules.longest_silence, link, &own_.allowed_networks);
        post([this, name, link, problem] { connected(name, link, problem); });
      });
    }
  }

  std::string next_undialled() {
    std::string name = std::move(undialled_.front());
    undialled_.pop_front();
    return name;
  }

  void end_dial(Peer& peer) {
    if (!std::exchange(peer.dialling, false)) return;
    --dials_;
    dial_next();
  }

  void tick() override {
    while (!undialled_.empty() &&
           Clock::now() - peers_.at(undialled_.front()).named_at > options.rules.longest_silence) {
      give_up(next_undialled(), fmt::format("{} other hosts are being dialled", kMaxDials));
    }
  }

  void connected(const std::string& name, Link link, const std::string& problem) {
    if (!problem.empty()) return give_up(name, problem);
    Peer& peer = peers_.at(name);
    peer.link = link;
    names_[link] = name;
    send(link, Greeting{options.settings});
    send(link, Weights{options.weights.checksums});
    for (const TransferMessage& message : std::exchange(peer.unsent, {})) send(link, message);
    if (const auto early = lost_early_.extract(link)) lose(link, early.mapped());
  }

  void weights_changed() override {
    for (const auto& [link, name] : names_) send(link, Weights{options.weights.checksums});
  }

  void tell(Peer& peer, TransferMessage message) {
    if (peer.link) {
      send(*peer.link, message);
    } else {
      peer.unsent.push_back(std::move(message));
    }
  }

  void lose(Link link, const cluster::ControlLinks::Loss& loss) override {
    const auto name = names_.extract(link);
    if (!name) {
      lost_early_[link] = loss;
      return;
    }
    if (!loss.was_trusted) return give_up(name.mapped(), loss.how);
    const std::string problem =
        fmt::format("the prefill server at {} was lost: {}", name.mapped(), loss.how);
    log.warn("{}", problem);
    forget(name.mapped(), problem);
  }

  // Only the log has the cause, or a client could find out what listens on this server's networks.
  void give_up(const std::string& name, const std::string& cause) {
    log.warn("cannot reach a prefill server at {}: {}", name, cause);
    forget(name, fmt::format("cannot reach a prefill server at {}; check bootstrap_host and "
                             "bootstrap_port, and see the decode server's log for the cause",
                             name));
  }

  // The next request that names it calls again.
  void forget(const std::string& name, const std::string& problem) {
    abandon_all(peers_.at(name), problem);
    end_dial(peers_.at(name));
    peers_.erase(name);
  }

  void abandon_all(const Peer& peer, const std::string& problem) {
    while (!peer.requests.empty()) abandon(peer.requests.begin()->second, problem);
  }

  void receive(Link link, TransferMessage message) override {
    if (!names_.contains(link)) return;
    const std::string name = "the prefill server at " + names_.at(link);
    Peer& peer = peers_.at(names_.at(link));
    end_dial(peer);
    if (!peer.refusal.empty()) return;
    peer.refusal = mismatch(message, name);
    if (!peer.refusal.empty()) {
      log.warn("{}", peer.refusal);
      abandon_all(peer, peer.refusal);
    } else if (auto* offer = std::get_if<Offer>(&message)) {
      if (peer.offer.groups.empty()) log.info("connected to {}", name);
      peer.offer = std::move(*offer);
    }
    std::visit(
        [&](const auto& about) {
          if constexpr (requires { about.room; }) {
            if (!peer.requests.contains(about.room)) return;
            const RequestId id = peer.requests.at(about.room);
            try {
              take(id, peer, about);
            } catch (const Error& error) {
              abandon(id, fmt::format("{}: {:.1000}", name, error.what()));
            }
          }
        },
        message);
  }

  static void require(bool holds, const char* flaw) {
    if (!holds) throw failure(fmt::format("it sent {}", flaw));
  }

  void take(RequestId /*id*/, const Peer& /*peer*/, const auto& /*message*/) {
    require(false, "a decode server's message");
  }
  void take(RequestId id, const Peer& /*peer*/, const Drop& drop) {
    abandon(id,
            passed_on(drop.why, fmt::format("the prefill server at {}: ", transfers_.at(id).peer)));
  }

  void take(RequestId id, const Peer& peer, const Pages& more) {
    Transfer& transfer = transfers_.at(id);
    const std::vector<PageId>& full = transfer.pages.full;
    const int64_t count = std::ssize(more.pages.full);
    const int64_t left = std::ssize(full) - transfer.announced;
    require(more.group >= 0 && more.group < std::ssize(peer.offer.groups), "an unknown group");
    const PageLists none;
    const PageLists& last = count == left ? transfer.pages : none;
    require(count > 0 && count <= left && more.pages.window.size() == last.window.size() &&
                more.pages.slots.size() == last.slots.size(),
            "the wrong number of pages");
    const int64_t first = std::exchange(transfer.announced, transfer.announced + count);
    if (transfer.pulls == 0) transfer.pulling_since = Clock::now();

    const std::vector<RemotePools>& group = peer.offer.groups[more.group];
    const int64_t cached = std::clamp<int64_t>(transfer.pages.cached - first, 0, count);
    start_pulls(id, group, PageKind::kFull, std::span(more.pages.full).subspan(cached),
                std::span(full).subspan(first + cached, count - cached));
    start_pulls(id, group, PageKind::kWindow, more.pages.window, last.window);
    start_pulls(id, group, PageKind::kSlot, more.pages.slots, last.slots);
  }

  // One for each rank of the request's own group.
  void start_pulls(RequestId id, std::span<const RemotePools> group, PageKind kind,
                   std::span<const PageId> from, std::span<const PageId> into) {
    if (from.empty()) return;
    Transfer& transfer = transfers_.at(id);
    const std::vector<RemotePools>& ranks = options.groups[transfer.group];
    for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
      const int64_t number = transfer.group * std::ssize(ranks) + rank;
      Pull pull = plan_pull(ranks[rank], group, number, kind);
      const auto [lowest, highest] = std::ranges::minmax(from);
      for (const Read& read : pull.reads) {
        require(lowest > kReservedPage && static_cast<int64_t>(highest) < read.from.pages,
                "a page that it lacks");
      }
      pull.from_pages.assign(from.begin(), from.end());
      pull.into_pages.assign(into.begin(), into.end());
      transfer.bytes += pull.bytes();
      ++transfer.pulls;
      own_.pull_on(number, std::move(pull), [this, id, box = mailbox](std::string problem) {
        box->push([this, id, problem = std::move(problem)] { pulled(id, problem); });
      });
    }
  }

  void pulled(RequestId id, const std::string& problem) {
    Transfer& transfer = transfers_.at(id);
    if (!problem.empty()) {
      abandon(id, fmt::format("reading pages from the prefill server at {} failed: {}; if it is "
                              "alive, check that UCX can reach its ranks",
                              transfer.peer, problem));
    }
    if (--transfer.pulls > 0) return;
    transfer.pulling += Clock::now() - transfer.pulling_since;
    if (transfer.ended) {
      release(id);
    } else if (transfer.announced == std::ssize(transfer.pages.full)) {
      tell(peers_.at(transfer.peer), Done{transfer.room});
    }
  }

  void take(RequestId id, const Peer& /*peer*/, const Commit& commit) {
    const Transfer& transfer = transfers_.at(id);
    const Output& first = commit.first;
    require(!transfer.pages.full.empty() && transfer.announced == std::ssize(transfer.pages.full) &&
                transfer.pulls == 0,
            "a token before its pages");
    const auto is_token = [&](TokenId token) { return token >= 0 && token < own_.vocab; };
    require(first.tokens.size() == transfer.tokens && std::ranges::all_of(first.tokens, is_token) &&
                first.scores.size() == (transfer.scored ? transfer.tokens : 0),
            "an impossible first token");
    change_status([&](KvTransferStatus& status) {
      status.last_seconds = cluster::Seconds(transfer.pulling).count();
      status.last_bytes = transfer.bytes;
    });
    peers_.at(transfer.peer).requests.erase(transfer.room);
    release(id);
    host.hand_over(id, first);
  }

  void abandon(RequestId id, const std::string& problem) { abandon(id, failed(failure(problem))); }

  // The request ends now, and its pages return once no rank is reading into them.
  void abandon(RequestId id, const Finish& why) {
    const auto found = transfers_.find(id);
    if (found == transfers_.end() || std::exchange(found->second.ended, true)) return;
    const Transfer& transfer = found->second;
    Peer& peer = peers_.at(transfer.peer);
    peer.requests.erase(transfer.room);
    tell(peer, Drop{transfer.room, why});
    change_status([&](KvTransferStatus& status) {
      ++(transfer.pages.full.empty() ? status.failed_waiting : status.failed_moving);
    });
    host.drop(id, why);
    if (transfer.pulls == 0) release(id);
  }

  void release(RequestId id) {
    const bool had_pages = !transfers_.extract(id).mapped().pages.full.empty();
    change_status(
        [&](KvTransferStatus& status) { --(had_pages ? status.moving : status.waiting); });
    host.give_back(id);
  }

  const DecodeOptions own_;
  std::map<std::string, Peer> peers_;  // By address.
  std::deque<std::string> undialled_;  // Peers that wait for one of kMaxDials, oldest first.
  int64_t dials_ = 0;
  std::map<Link, std::string> names_;
  std::map<Link, cluster::ControlLinks::Loss> lost_early_;  // Before their dialler had reported.
  std::map<RequestId, Transfer> transfers_;
};

}  // namespace

std::unique_ptr<TransferEndpoint> make_kv_receiver(EndpointOptions endpoint, DecodeOptions options,
                                                   KvTransferListener& host, spdlog::logger& log) {
  return std::make_unique<KvReceiver>(std::move(endpoint), std::move(options), host, log);
}

}  // namespace shoal::transfer
