#pragma once

#include <spdlog/fwd.h>

#include <thread>

#include "base/channel.h"
#include "cluster/control/control_links.h"
#include "cluster/transfer/transfer_messages.h"
#include "model/checkpoint/fingerprint.h"

namespace shoal::transfer {

struct EndpointOptions {
  cluster::LinkRules rules;
  cluster::SharedSettings settings;  // The model, and the cache's format.
  Fingerprint weights;
  std::vector<std::vector<RemotePools>> groups;  // This server's ranks.
};

// What the two endpoints share: links to other servers, and one thread that owns all of the state.
class TransferEndpoint : public KvTransfer {
 public:
  KvTransferStatus status() const final;
  void stop() final;
  // For a group whose ranks have started again.
  void replace_group(int64_t group, std::vector<RemotePools> ranks);
  // While none of this server's requests is open.
  void replace_weights(Fingerprint weights);

 protected:
  using Clock = std::chrono::steady_clock;
  using Link = cluster::ControlLinks::Link;
  using Mailbox = Channel<std::function<void()>>;

  // A subclass calls begin() last in its constructor, and stop() first in its destructor.
  TransferEndpoint(EndpointOptions own, KvTransferListener& engine, spdlog::logger& logger);
  void begin();

  void post(std::function<void()> work) { mailbox->push(std::move(work)); }
  void send(Link link, const TransferMessage& message) {
    links.send(link, encode_message(message));
  }
  // Why this server cannot work with the sender of a Greeting or of Weights. Otherwise empty.
  std::string mismatch(const TransferMessage& message, const std::string& sender) const;
  void change_status(const std::function<void(KvTransferStatus&)>& change);

  virtual void receive(Link link, TransferMessage message) = 0;
  virtual void lose(Link link, const cluster::ControlLinks::Loss& loss) = 0;
  virtual void tick() {}  // A few times a second.
  virtual void groups_changed() {}
  virtual void weights_changed() = 0;

  EndpointOptions options;
  KvTransferListener& host;
  spdlog::logger& log;
  const std::shared_ptr<Mailbox> mailbox =
      std::make_shared<Mailbox>();  // It may outlive the endpoint.
  cluster::ControlLinks links;

 private:
  mutable std::mutex mutex_;
  KvTransferStatus status_;
  std::jthread thread_;
};

}  // namespace shoal::transfer
