// A prefill server's KV transfer. It matches the two halves of each request, which come in any
// order.

#include <spdlog/logger.h>

#include "cluster/transfer/endpoints.h"

namespace shoal::transfer {
namespace {

Finish room_in_use() {
  return failed(invalid_field("bootstrap_room", "is in use by another request"));
}

class KvSender final : public TransferEndpoint {
 public:
  KvSender(EndpointOptions endpoint, PrefillOptions& own, KvTransferListener& engine,
           spdlog::logger& logger)
      : TransferEndpoint(std::move(endpoint), engine, logger), longest_wait_(own.longest_wait) {
    own.address.port = links.listen(own.address, kBootstrapRemedy);
    log.info("decode servers are awaited at {}", own.address.text());
    begin();
  }
  ~KvSender() override { stop(); }

  void open(RequestId id, const BootstrapInfo& bootstrap, const Request& request) override {
    post([this, id, room = bootstrap.room, digest = digest_of(request)] {
      Meeting* meeting = enter(room, &Meeting::own_digest, digest);
      if (meeting == nullptr) {
        host.drop(id, room_in_use());
        return;
      }
      meeting->request = id;
      rooms_[id] = room;
      change_status([](KvTransferStatus& status) { ++status.waiting; });
      review(room);
    });
  }

  void pin(RequestId id, int64_t group, PageLists pages) override {
    with(id, [this, group, pages = std::move(pages)](Room room, Meeting& meeting) {
      send(*meeting.link, Pages{room, group, pages});
    });
  }

  void computed(RequestId id, const Output& first) override {
    with(id, [first](Room, Meeting& meeting) { meeting.first = first; });
  }

  void close(RequestId id, const Finish& why) override {
    with(id, [why](Room, Meeting& meeting) {
      meeting.problem = passed_on(why, "the prefill server ended the request: ");
    });
  }

 private:
  // One that has failed stays until both halves have come, so that the later hears why.
  struct Meeting {
    Clock::time_point opened = Clock::now();
    std::optional<uint64_t> own_digest;  // These two are set as the halves come.
    std::optional<uint64_t> their_digest;
    std::optional<RequestId> request;  // And these two until they have been told of a problem.
    std::optional<Link> link;
    bool wanted = false;
    bool started = false;
    bool read = false;
    std::optional<Output> first;
    std::optional<Finish> problem;
  };

  struct Peer {
    std::string name;
    std::string refusal;
    bool has_offer = false;
    Weights weights;
    std::string other_weights;  // How they differ from this server's, for now.
  };

  void with(RequestId id, std::function<void(Room, Meeting&)> change) {
    post([this, id, change = std::move(change)] {
      if (!rooms_.contains(id)) return;
      const Room room = rooms_.at(id);
      change(room, meetings_.at(room));
      review(room);
    });
  }

  // Null if that half is already there. After a failure, the same half again is a new attempt.
  Meeting* enter(Room room, std::optional<uint64_t> Meeting::* half, uint64_t digest) {
    Meeting& meeting = meetings_[room];
    if (meeting.*half && !meeting.problem) return nullptr;
    if (meeting.*half) meeting = {};
    meeting.*half = digest;
    return &meeting;
  }

  void receive(Link link, TransferMessage message) override {
    if (std::holds_alternative<Greeting>(message)) {
      peers_[link] = {.name = "the decode server at " + links.state(link).remote_host};
      send(link, Greeting{options.settings});
      refuse_if_unlike(link, message);
    } else if (std::holds_alternative<Weights>(message) && peers_.contains(link)) {
      Peer& peer = peers_.at(link);
      if (!peer.refusal.empty()) return;
      peer.weights = std::get<Weights>(std::move(message));
      peer.other_weights = mismatch(peer.weights, peer.name);
      if (std::exchange(peer.has_offer, true)) return;
      send(link, Offer{options.groups});
      log.info("{} has connected", peer.name);
      if (!peer.other_weights.empty()) log.warn("{}", peer.other_weights);
    } else if (const auto* expect = std::get_if<Expect>(&message);
               expect != nullptr && peers_.contains(link)) {
      Meeting* meeting = enter(expect->room, &Meeting::their_digest, expect->digest);
      if (meeting == nullptr) {
        send(link, Drop{expect->room, room_in_use()});
        return;
      }
      meeting->link = link;
      const std::string& refusal = peers_.at(link).refusal;
      if (!meeting->problem && !refusal.empty()) meeting->problem = failed(failure(refusal));
      review(expect->room);
    } else {
      std::visit(
          [&](const auto& about) {
            if constexpr (requires { about.room; }) follow(link, about.room, message);
          },
          message);
    }
  }

  void groups_changed() override {
    for (const auto& [link, peer] : peers_) {
      if (peer.has_offer) send(link, Offer{options.groups});
    }
  }

  void weights_changed() override {
    for (auto& [link, peer] : peers_) peer.other_weights = mismatch(peer.weights, peer.name);
  }

  void refuse_if_unlike(Link link, const TransferMessage& greeting) {
    Peer& peer = peers_.at(link);
    peer.refusal = mismatch(greeting, peer.name);
    if (!peer.refusal.empty()) log.warn("{}", peer.refusal);
  }

  void follow(Link link, Room room, const TransferMessage& message) {
    const auto found = meetings_.find(room);
    if (found == meetings_.end() || found->second.link != link) return;
    Meeting& meeting = found->second;
    meeting.wanted |= std::holds_alternative<Want>(message);
    meeting.read |= std::holds_alternative<Done>(message);
    if (const auto* drop = std::get_if<Drop>(&message)) {
      meeting.problem = passed_on(drop->why, peers_.at(link).name + " ended the request: ");
      meeting.link.reset();
    }
    review(room);
  }

  void lose(Link link, const cluster::ControlLinks::Loss& loss) override {
    const auto peer = peers_.extract(link);
    if (!peer) {
      log.warn("dropped a stranger at the bootstrap port: {}", loss.how);
      return;
    }
    const std::string problem = fmt::format("{} was lost: {}", peer.mapped().name, loss.how);
    log.warn("{}", problem);
    for (auto next = meetings_.begin(); next != meetings_.end();) {
      auto& [room, meeting] = *next++;
      if (meeting.link != link) continue;
      meeting.problem = failed(failure(problem));
      review(room);
    }
  }

  void tick() override {
    for (auto next = meetings_.begin(); next != meetings_.end();) {
      auto& [key, meeting] = *next++;
      const Room room = key;
      if ((meeting.request && meeting.link) || Clock::now() - meeting.opened < longest_wait_)
        continue;
      meeting.problem = failed(failure(fmt::format(
          "the {} server did not get the request of bootstrap_room {} in {:g} s; send it to both "
          "servers, as `shoal router` does",
          meeting.request ? "decode" : "prefill", room.number, longest_wait_.count())));
      review(room);
      meetings_.erase(room);
    }
  }

  // Does whatever has become due.
  void review(Room room) {
    Meeting& meeting = meetings_.at(room);
    const bool both_came = meeting.own_digest && meeting.their_digest;
    if (both_came && meeting.own_digest != meeting.their_digest && !meeting.problem) {
      meeting.problem = failed(failure(
          "the prefill and decode servers have different prompts for one bootstrap_room; give both "
          "the same request, tokenizer, chat template and LoRA adapters"));
    }
    // Neither server's weights change while its half is open.
    if (both_came && !meeting.problem && !peers_.at(*meeting.link).other_weights.empty())
      meeting.problem = failed(failure(peers_.at(*meeting.link).other_weights));
    if (meeting.problem) {
      if (meeting.link) send(*std::exchange(meeting.link, {}), Drop{room, *meeting.problem});
      if (meeting.request) {
        change_status([&](KvTransferStatus& status) {
          ++(meeting.started ? status.failed_moving : status.failed_waiting);
        });
        host.drop(*meeting.request, *meeting.problem);
        release(meeting);
      }
      if (both_came) meetings_.erase(room);
    } else if (both_came && meeting.wanted && !std::exchange(meeting.started, true)) {
      change_status([](KvTransferStatus& status) {
        --status.waiting;
        ++status.moving;
      });
      host.start(*meeting.request);
    } else if (meeting.read && meeting.first) {
      send(*meeting.link, Commit{room, *meeting.first});
      const RequestId id = *meeting.request;
      release(meeting);
      host.hand_over(id, std::move(*meeting.first));
      meetings_.erase(room);
    }
  }

  void release(Meeting& meeting) {
    change_status(
        [&](KvTransferStatus& status) { --(meeting.started ? status.moving : status.waiting); });
    rooms_.erase(*meeting.request);
    host.give_back(*std::exchange(meeting.request, {}));
  }

  const cluster::Seconds longest_wait_;
  std::map<Link, Peer> peers_;
  std::map<Room, Meeting> meetings_;
  std::map<RequestId, Room> rooms_;
};

}  // namespace

std::unique_ptr<TransferEndpoint> make_kv_sender(EndpointOptions endpoint, PrefillOptions& options,
                                                 KvTransferListener& host, spdlog::logger& log) {
  return std::make_unique<KvSender>(std::move(endpoint), options, host, log);
}

}  // namespace shoal::transfer
