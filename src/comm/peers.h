#pragma once

#include "comm/comm.h"

namespace shoal {

// Owns a rank's exchange buffers and links. Making it exercises the connection to every peer.
class Peers {
 public:
  // `fabric` is null for a lone rank. All three must outlive this.
  Peers(const Plan& plan, Device& device, Fabric* fabric);

  // The channel for a step, or for one half of it, in which attention group g has group_tokens[g]
  // token rows.
  Comm comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half = {}) const;
  bool can_be_captured() const { return fabric_ == nullptr || fabric_->can_be_captured(); }
  // The part of the plan that the fabric allocated, not the device.
  int64_t window_bytes() const { return window_bytes_; }

  Fabric* fabric() const { return fabric_; }
  const ExchangeBuffers& buffers() const { return buffers_; }

 private:
  struct Lane {
    std::unique_ptr<Window> window;
    std::unique_ptr<ExpertLink> counted;
    RoundBuffers buffers;
  };

  void probe(std::byte* memory, int64_t room);

  const Plan& plan_;
  Device& device_;
  Fabric* fabric_;
  Buffer memory_;
  int64_t window_bytes_ = 0;
  ExchangeBuffers buffers_;
  std::vector<Lane> lanes_;
  std::unique_ptr<Fabric> threaded_;
};

}  // namespace shoal
