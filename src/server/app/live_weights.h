#pragma once

#include "cluster/transfer/transfer_endpoint.h"
#include "runtime/engine/engine.h"
#include "server/app/weight_ranks.h"
#include "server/service/weight_control.h"

namespace shoal {

// Takes the engine and the ranks through updates, pauses and releases, on a thread of its own.
//
// The engine steps only while generation is not paused, all memory is kept, and every rank has all
// of one set of weights.
class LiveWeights final : public api::WeightControl {
 public:
  // `endpoint` is null without disaggregation. All but `model` must outlive it.
  LiveWeights(const Invocation& call, const ModelConfig& model, Engine& engine, WeightRanks& ranks,
              transfer::TransferEndpoint* endpoint);
  ~LiveWeights() override;

  void post(std::function<void()> work) override;
  std::string model_path() const override;

  int64_t update(const api::WeightUpdate& update) override;
  void pause(api::PauseMode mode) override;
  void go_on() override;
  void release(api::MemoryTags tags) override;
  void resume(api::MemoryTags tags) override;
  void load_adapter(const std::string& name, const std::string& path) override;
  void unload_adapter(const std::string& name) override;

 private:
  WeightSet locate(const api::WeightUpdate& update);
  Fingerprint check(const WeightSet& weights);
  void hold_ranks();
  int64_t empty_engine();
  int64_t await_slot();
  std::optional<std::string> load(const WeightSet& weights);
  std::optional<Error> read_again();
  std::optional<Error> settle();
  void keep(KeepMemory memory);

  const Invocation& call_;
  const bool holds_draft_model_;
  Engine& engine_;
  WeightRanks& ranks_;
  transfer::TransferEndpoint* endpoint_;

  // Only its thread uses these.
  WeightSet served_;
  int64_t updates_tried_ = 0;
  bool is_paused_ = false;
  bool is_loaded_ = true;
  KeepMemory kept_;
  WeightRanks::Hold hold_;  // While the ranks could not regroup.

  mutable std::mutex path_mutex_;
  std::string path_;
  std::atomic<int64_t> posted_ = 0;
  Channel<std::function<void()>> work_;
  std::stop_source stop_;
  std::jthread thread_;
};

}  // namespace shoal
