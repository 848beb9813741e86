#pragma once

#include "compute/ops/exchange_ops.h"

namespace shoal {

// For FP32 activations in host memory. These only move and add, so one version serves.
class HostExchangeOps final : public ExchangeOps {
 public:
  void run(const SumParts& op) override;
  void run(const JoinColumns& op) override;
  void run(const PackMessages& op) override;
  void run(const RelayMessages& op) override;
  void run(const OpenMessages& op) override;
  void run(const Combine& op) override;
  void run(const CountSlots& op) override;
  void run(const StoreExperts& op) override;
};

}  // namespace shoal
