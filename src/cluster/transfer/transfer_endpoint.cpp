#include "cluster/transfer/transfer_endpoint.h"

namespace shoal::transfer {
namespace {

constexpr std::chrono::milliseconds kTick{200};

}  // namespace

TransferEndpoint::TransferEndpoint(EndpointOptions own, KvTransferListener& engine,
                                   spdlog::logger& logger)
    : options(std::move(own)),
      host(engine),
      log(logger),
      links(options.rules, {.message =
                                [this](Link link, std::string_view bytes) {
                                  post([this, link, message = decode_message(bytes)]() mutable {
                                    receive(link, std::move(message));
                                  });
                                },
                            .lost =
                                [this](Link link, const cluster::ControlLinks::Loss& loss) {
                                  post([this, link, loss] { lose(link, loss); });
                                }}) {}

void TransferEndpoint::begin() {
  thread_ = std::jthread([this](const std::stop_token& stop) {
    for (Clock::time_point ticked = Clock::now(); !stop.stop_requested();) {
      if (const auto work = mailbox->pop(kTick)) (*work)();
      if (Clock::now() - ticked < kTick) continue;
      ticked = Clock::now();
      tick();
    }
  });
}

void TransferEndpoint::stop() {
  if (!thread_.joinable()) return;
  post([source = thread_.get_stop_source()]() mutable { source.request_stop(); });
  thread_.join();
  links.flush();
}

void TransferEndpoint::replace_group(int64_t group, std::vector<RemotePools> ranks) {
  post([this, group, ranks = std::move(ranks)] {
    options.groups[group] = ranks;
    groups_changed();
  });
}

void TransferEndpoint::replace_weights(Fingerprint weights) {
  post([this, weights = std::move(weights)] {
    options.weights = weights;
    weights_changed();
  });
}

std::string TransferEndpoint::mismatch(const TransferMessage& message,
                                       const std::string& sender) const {
  std::string found;
  if (const auto* greeting = std::get_if<Greeting>(&message)) {
    found = cluster::differences(options.settings, greeting->settings, sender);
  } else if (const auto* weights = std::get_if<Weights>(&message)) {
    found = differing_tensors(options.weights, weights->checksums, sender);
  }
  return found.empty() ? found : "the two servers do not match: " + found;
}

KvTransferStatus TransferEndpoint::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

void TransferEndpoint::change_status(const std::function<void(KvTransferStatus&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(status_);
}

}  // namespace shoal::transfer
