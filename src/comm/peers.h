#pragma once

#include "comm/comm.h"

namespace shoal {

// Owns a rank's exchange buffers and links. Making it exercises the connection to every peer.
class Peers {
 public:
  // `fabric` is null for a lone rank. All three must outlive this.
  Peers(const Plan& plan, Device& device, Fabric* fabric);

  // The channel for a step in which attention group g has group_tokens[g] token rows.
  Comm comm(std::vector<int64_t> group_tokens, bool decodes) const;
  bool can_be_captured() const { return fabric_ == nullptr || fabric_->can_be_captured(); }
  // The part of the plan that the fabric allocated, not the device.
  int64_t window_bytes() const { return window_ ? plan_.bytes.exchange : 0; }

 private:
  void probe(std::byte* memory);

  const Plan& plan_;
  Device& device_;
  Fabric* fabric_;
  std::unique_ptr<Window> window_;
  std::unique_ptr<ExpertLink> counted_;
  Buffer memory_;
  ExchangeBuffers buffers_;
};

}  // namespace shoal
