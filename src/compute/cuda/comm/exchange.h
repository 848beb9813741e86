#pragma once

#include "compute/cuda/queue.h"
#include "compute/ops/exchange_ops.h"

namespace shoal::cuda {

class CudaExchangeOps final : public ExchangeOps {
 public:
  explicit CudaExchangeOps(Queue& queue) : queue_(queue) {}

  void run(const SumParts& op) override;
  void run(const JoinColumns& op) override;
  void run(const PackMessages& op) override;
  void run(const RelayMessages& op) override;
  void run(const OpenMessages& op) override;
  void run(const Combine& op) override;
  void run(const CountSlots& op) override;
  void run(const StoreExperts& op) override;

 private:
  Queue& queue_;
};

}  // namespace shoal::cuda
