#pragma once

#include <fmt/ranges.h>

#include <set>

#include "compute/ops/forwarding_device.h"
#include "compute/reference/reference_device.h"

namespace shoal {

// Runs ops on `reference`, and writes down every argument that a captured graph would freeze.
class RecordingDevice final : public ForwardingDevice<RecordingDevice> {
 public:
  RecordingDevice() : ForwardingDevice(make_reference_device()) {}

  std::vector<std::string> calls;
  std::set<int32_t> routed_slots;
  std::vector<int64_t> routed_rows;  // In each call.
  int64_t replays = 0;

  std::function<void()> capture(std::function<void()> queue) override {
    return [this, queue] {
      ++replays;
      queue();
    };
  }

  void watch(const Embed& op) {
    record(op, op.tokens, op.last_sampled_tokens, op.table, op.token_pool, op.residual,
           op.resolved);
  }
  void watch(const AddNorm& op) { record(op, op.residual, op.delta, op.gain, op.epsilon, op.out); }
  void watch(const MixStreams& op) {
    record(op, op.residual, op.delta, op.apart, op.mixes, op.coefficients, op.next.weight, op.gain,
           op.out);
  }
  void watch(const MixSnapshots& op) {
    record(op, op.residual, op.delta, op.apart, op.snapshots, op.count, op.sets_aside, op.gain,
           op.out, op.mixture);
  }
  void watch(const Gate& op) { record(op, op.values, op.gates, op.gain); }
  void watch(const MergeRows& op) { record(op, op.in, op.out, op.adds); }
  void watch(const ShortConv& op) {
    record(op, op.in, op.weight, op.sequences, op.slots, op.checkpoints, op.out);
  }
  void watch(const DeltaRule& op) {
    record(op, op.query, op.key, op.value, op.decays, op.strengths, op.sequences, op.slots, op.logs,
           op.checkpoints, op.out);
  }
  void watch(const WidenLogits& op) { record(op, op.in, op.places, op.out); }
  void watch(const LookUpNgrams& op) {
    record(op, op.sequences, op.token_pool, op.table.codes, op.out);
  }
  void watch(const AddNgrams& op) { record(op, op.residual, op.keys, op.value); }
  void watch(const RmsNorm& op) { record(op, op.values, op.gain, op.epsilon); }
  void watch(const Linear& op) { record(op, op.in, op.weight, op.bias, op.out); }
  void watch(const FeedForward& op) { record(op, op.in, op.weights, op.out, op.taps.addends); }
  void watch(const AddLowRank& op) {
    record(op, op.in, op.adapters, op.parts[0].up, op.out, op.slots, op.in_rows);
  }
  void watch(const GatherRows& op) { record(op, op.in, op.indices, op.out); }
  void watch(const MlaStore& op) {
    record(op, op.tokens, op.query, op.compressed, op.gain, op.epsilon, op.rope, op.cache);
  }
  void watch(const MlaAbsorb& op) { record(op, op.query, op.weights, op.out); }
  void watch(const MlaDecode& op) { record_attention(op, op.selected); }
  void watch(const MlaValues& op) { record(op, op.in, op.weights, op.out); }
  void watch(const MlaPrefill& op) {
    record(op, op.query, op.cache, op.pages, op.length, op.weights, op.softmax_scale, op.out);
  }
  void watch(const QkSquares& op) { record(op, op.query, op.key, op.out); }
  void watch(const QkNorm& op) {
    record(op, op.query, op.key, op.squares, op.query_gain, op.key_gain, op.epsilon);
  }
  void watch(const GqaStore& op) {
    record(op, op.tokens, op.query, op.key, op.value, op.rope, op.cache);
  }
  void watch(const GqaAttention& op) { record_attention(op); }
  void watch(const WindowStore& op) {
    record(op, op.tokens, op.query, op.key, op.gain, op.rope, op.window);
  }
  void watch(const PoolKeys& op) {
    record(op, op.values, op.gates, op.bias, op.gain, op.rope, op.sequences, op.states, op.cache,
           op.index.keys);
  }
  void watch(const WindowAttention& op) {
    record(op, op.query, op.window, op.pooled, op.selected, op.sequences, op.sinks, op.rope,
           op.out);
  }
  void watch(const IndexStore& op) {
    record(op, op.tokens, op.query, op.key, op.gain, op.bias, op.rope, op.cache.keys,
           op.cache.scales, op.query_codes, op.head_weights);
  }
  void watch(const IndexSelect& op) {
    record(op, op.query_codes, op.head_weights, op.cache.keys, op.cache.scales, op.sequences,
           op.selected);
  }
  void watch(const Route& op) {
    record(op, op.tokens, op.logits, op.bias, op.slot_of_expert, op.slots, op.weights);
    routed_rows.push_back(op.slots.shape[0]);
    routed_slots.insert(op.slots.data, op.slots.data + op.slots.elements());
  }
  void watch(const RunExperts& op) {
    record(op, op.in, op.slots, op.weights, op.first_slot, op.out, op.in_rows, op.taps.addends);
  }
  void watch(const Combine& op) { record(op, op.rows, op.slots, op.weights, op.shared, op.out); }
  void watch(const Sample& op) {
    record(op, op.logits, op.rows, op.biases, op.masks, op.pages, op.token_pool,
           op.last_sampled_tokens, op.out);
  }
  void watch(const AcceptDrafts& op) {
    record(op, op.rows, op.tokens, op.sampled, op.pages, op.last_kept, op.next_tokens,
           op.next_sequences, op.next_sampling);
  }
  void watch(const Logprobs& op) { forward(op); }  // Never captured.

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

  static std::string describe(const Sequences& sequences) {
    return describe(sequences.rows) + describe(sequences.pages) + describe(sequences.max_tokens) +
           describe(sequences.window_pages);
  }

  template <class Op>
  void record(const Op& op, const auto&... arguments) {
    calls.push_back(std::string(typeid(Op).name()) + (describe(arguments) + ...));
    forward(op);
  }

  void record_attention(const auto& op, const auto&... more) {
    record(op, op.query, op.cache, op.sequences, op.softmax_scale, op.out, more...);
  }
};

}  // namespace shoal
