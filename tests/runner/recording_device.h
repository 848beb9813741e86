#pragma once

#include <fmt/ranges.h>

#include <set>

#include "backend/reference/reference_device.h"

namespace shoal {

// Runs ops on `reference`, and writes down every argument that a captured graph would freeze.
class RecordingOps final : public Ops {
 public:
  explicit RecordingOps(Ops& inner) : inner_(inner) {}

  std::vector<std::string> calls;
  std::set<int32_t> routed_slots;

  void run(const Embed& op) override {
    record(op, op.tokens, op.sampled_by_seat, op.table, op.token_pool, op.residual);
  }
  void run(const AddNorm& op) override {
    record(op, op.residual, op.delta, op.gain, op.epsilon, op.out);
  }
  void run(const RmsNorm& op) override { record(op, op.values, op.gain, op.epsilon); }
  void run(const Linear& op) override { record(op, op.in, op.weight, op.bias, op.out); }
  void run(const FeedForward& op) override { record(op, op.in, op.weights, op.out); }
  void run(const GatherRows& op) override { record(op, op.in, op.indices, op.out); }
  void run(const MlaStore& op) override {
    record(op, op.tokens, op.query, op.compressed, op.gain, op.epsilon, op.rope, op.cache);
  }
  void run(const MlaAbsorb& op) override { record(op, op.query, op.weights, op.out); }
  void run(const MlaDecode& op) override { record_attention(op); }
  void run(const MlaValues& op) override { record(op, op.in, op.weights, op.out); }
  void run(const MlaPrefill& op) override {
    record(op, op.query, op.cache, op.pages, op.length, op.weights, op.softmax_scale, op.out);
  }
  void run(const GqaStore& op) override {
    record(op, op.tokens, op.query, op.key, op.value, op.rope, op.cache);
  }
  void run(const GqaAttention& op) override { record_attention(op); }
  void run(const Route& op) override {
    record(op, op.tokens, op.logits, op.bias, op.slot_of_expert, op.slots, op.weights);
    routed_slots.insert(op.slots.data, op.slots.data + op.slots.elements());
  }
  void run(const RunExperts& op) override {
    record(op, op.in, op.slots, op.weights, op.first_slot, op.out);
  }
  void run(const Combine& op) override {
    record(op, op.rows, op.slots, op.weights, op.shared, op.out);
  }
  void run(const Sample& op) override {
    record(op, op.logits, op.rows, op.biases, op.masks, op.pages, op.token_pool, op.sampled_by_seat,
           op.out);
  }
  void run(const Logprobs& op) override { inner_.run(op); }  // Never captured.

 private:
  template <class T>
  static std::string describe(const T& argument) {
    if constexpr (std::is_arithmetic_v<T>) {
      return fmt::format("{} ", argument);
    } else if constexpr (std::is_pointer_v<T>) {
      return fmt::format("{} ", fmt::ptr(argument));
    } else {
      return fmt::format("{}{}{} ", fmt::ptr(argument.data), argument.shape, argument.stride);
    }
  }

  template <class Op>
  void record(const Op& op, const auto&... arguments) {
    calls.push_back(std::string(typeid(Op).name()) + (describe(arguments) + ...));
    inner_.run(op);
  }

  void record_attention(const auto& op) {
    record(op, op.query, op.cache, op.sequences.rows, op.sequences.pages, op.sequences.max_tokens,
           op.softmax_scale, op.out);
  }

  Ops& inner_;
};

class RecordingDevice final : public Device {
 public:
  RecordingOps& ops() override { return ops_; }
  int64_t replays = 0;

  std::function<void()> capture(std::function<void()> calls) override {
    return [this, calls] {
      ++replays;
      calls();
    };
  }

  std::string description() const override { return "recording"; }
  const Sizing& sizing() const override { return inner_->sizing(); }
  Buffer allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  Buffer allocate_staging(int64_t bytes) override { return inner_->allocate_staging(bytes); }
  void reserve(const Workload& workload) override { inner_->reserve(workload); }
  int64_t allocated_bytes() const override { return inner_->allocated_bytes(); }
  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    return inner_->pack(shape, read);
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    return inner_->pack(shape, read);
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixSource& source) override {
    return inner_->pack(shape, source);
  }
  void upload(void* device, const void* host, int64_t bytes) override {
    inner_->upload(device, host, bytes);
  }
  void download(void* host, const void* device, int64_t bytes) override {
    inner_->download(host, device, bytes);
  }
  std::unique_ptr<Fence> make_fence() override { return inner_->make_fence(); }

 private:
  std::unique_ptr<Device> inner_ = make_reference_device();
  RecordingOps ops_{inner_->ops()};
};

}  // namespace shoal
