#include "bench/metered_device.h"

#include <algorithm>
#include <chrono>
#include <span>

namespace shoal::bench {
namespace {

// `rows` input rows, which between them meet `matrices` matrices of `elements` each.
Usage product(int64_t rows, int64_t elements, WeightFormat format, int64_t matrices = 1) {
  const int64_t element_bytes = format == WeightFormat::kBF16 ? 2 : 1;
  return {.flops = static_cast<double>(2 * rows * elements),
          .weight_bytes = static_cast<double>(matrices * elements * element_bytes)};
}

Usage ffns(int64_t rows, const FfnShape& shape, int64_t matrices = 1) {
  return product(rows, 3 * shape.hidden * shape.width, shape.format, matrices);
}

Usage head_product(int64_t rows, const MlaUpShape& shape, int64_t head_rows) {
  return product(rows, shape.heads * head_rows * shape.latent, shape.format);
}

// The last `tokens` positions of a sequence, attending causally.
template <class Op>
Usage attention(const Op& op, int64_t tokens, int64_t length) {
  const int64_t pairs = length == 0 ? 0 : tokens * (2 * length - tokens + 1) / 2;
  const int64_t widths = op.query.shape[2] + op.out.shape[2];
  return {.flops = static_cast<double>(2 * pairs * op.query.shape[1] * widths)};
}

template <class Op>
Usage attention(const Op& op) {
  Usage usage;
  for (int64_t i = 0; i < op.sequences.rows.shape[0]; ++i) {
    usage += attention(op, op.sequences.rows[i].tokens, op.sequences.rows[i].length);
  }
  return usage;
}

class MeteredOps final : public Ops {
 public:
  MeteredOps(Ops& ops, Meter& meter) : ops_(ops), meter_(meter) {}

  void run(const Embed& op) override { record(kOthers, op); }
  void run(const AddNorm& op) override { record(kOthers, op); }
  void run(const RmsNorm& op) override { record(kOthers, op); }
  void run(const GatherRows& op) override { record(kOthers, op); }
  void run(const MlaStore& op) override { record(kOthers, op); }
  void run(const GqaStore& op) override { record(kOthers, op); }
  void run(const Route& op) override { record(kOthers, op); }
  void run(const Combine& op) override { record(kOthers, op); }
  void run(const Sample& op) override { record("sampling", op); }
  void run(const Logprobs& op) override { record("sampling", op); }
  void run(const MlaDecode& op) override { record("attention", op, attention(op)); }
  void run(const GqaAttention& op) override { record("attention", op, attention(op)); }

  void run(const Linear& op) override {
    const MatrixShape& shape = op.weight->shape();
    record("linear", op, product(op.in.shape[0], shape.rows() * shape.columns, shape.format));
  }

  void run(const FeedForward& op) override {
    record("dense FFN", op, ffns(op.in.shape[0], op.weights->shape()));
  }

  void run(const MlaAbsorb& op) override {
    const MlaUpShape& shape = op.weights->shape();
    record("MLA heads", op, head_product(op.query.shape[0], shape, shape.nope));
  }

  void run(const MlaValues& op) override {
    const MlaUpShape& shape = op.weights->shape();
    record("MLA heads", op, head_product(op.in.shape[0], shape, shape.value));
  }

  // Expanding an earlier chunk's keys again is not needed work.
  void run(const MlaPrefill& op) override {
    const MlaUpShape& shape = op.weights->shape();
    Usage usage = head_product(op.query.shape[0], shape, shape.nope + shape.value);
    record("attention", op, usage += attention(op, op.query.shape[0], op.length));
  }

  void run(const RunExperts& op) override {
    std::vector<int64_t> loads(op.weights->shape().count);
    int64_t choices = 0;
    for (const int32_t slot : std::span(op.slots.data, op.slots.elements())) {
      if (slot == kNoSlot) continue;
      ++loads.at(slot - op.first_slot);
      ++choices;
    }
    const int64_t used = std::ssize(loads) - std::ranges::count(loads, 0);
    meter_.experts_used.push_back(static_cast<double>(used));
    meter_.busiest_share.push_back(static_cast<double>(std::ranges::max(loads)) /
                                   static_cast<double>(choices));
    record("experts", op, ffns(choices, op.weights->shape(), used));
  }

 private:
  static constexpr std::string_view kOthers = "others";

  template <class Op>
  void record(std::string_view name, const Op& op, Usage usage = {}) {
    const auto start = std::chrono::steady_clock::now();
    ops_.run(op);
    usage.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    meter_.by_op[name] += usage;
  }

  Ops& ops_;
  Meter& meter_;
};

class MeteredDevice final : public Device {
 public:
  MeteredDevice(std::unique_ptr<Device> device, Meter& meter)
      : device_(std::move(device)), ops_(device_->ops(), meter) {}

  Ops& ops() override { return ops_; }

  std::string description() const override { return device_->description(); }
  const Sizing& sizing() const override { return device_->sizing(); }
  Buffer allocate(int64_t bytes) override { return device_->allocate(bytes); }
  Buffer allocate_staging(int64_t bytes) override { return device_->allocate_staging(bytes); }
  void reserve(const Workload& workload) override { device_->reserve(workload); }
  int64_t allocated_bytes() const override { return device_->allocated_bytes(); }
  std::unique_ptr<Matrix> pack(const MatrixShape& shape, const MatrixReader& read) override {
    return device_->pack(shape, read);
  }
  std::unique_ptr<Ffns> pack(const FfnShape& shape, const FfnReader& read) override {
    return device_->pack(shape, read);
  }
  std::unique_ptr<MlaUp> pack(const MlaUpShape& shape, const MatrixSource& source) override {
    return device_->pack(shape, source);
  }
  void upload(void* device, const void* host, int64_t bytes) override {
    device_->upload(device, host, bytes);
  }
  void download(void* host, const void* device, int64_t bytes) override {
    device_->download(host, device, bytes);
  }
  std::unique_ptr<Fence> make_fence() override { return device_->make_fence(); }
  std::function<void()> capture(std::function<void()> calls) override {
    return device_->capture(std::move(calls));
  }

 private:
  std::unique_ptr<Device> device_;
  MeteredOps ops_;
};

}  // namespace

Usage& Usage::operator+=(const Usage& other) {
  seconds += other.seconds;
  flops += other.flops;
  weight_bytes += other.weight_bytes;
  return *this;
}

std::unique_ptr<Device> meter_device(std::unique_ptr<Device> device, Meter& meter) {
  return std::make_unique<MeteredDevice>(std::move(device), meter);
}

}  // namespace shoal::bench
