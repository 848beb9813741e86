#include <map>

#include "base/error.h"
#include "compute/cuda/driver/handles.h"
#include "compute/cuda/offload/offload.h"

namespace shoal::cuda {
namespace {

class CudaOffloadOps final : public OffloadOps {
 public:
  explicit CudaOffloadOps(Queue& queue) : queue_(queue) {
    queue_.begin_op("the start of the stream for experts' weights", 0);
    with_main_stream([&](cudaStream_t /*main*/) {
      uploads_ = make_stream();
      uploaded_ = make_event();
    });
  }

  void run(const SendToHost& op) override {
    begin("SendToHost ({} tokens, {} each of {} experts)", op.round);
    launch_send(queue_, op);
  }

  void run(const ReceiveFromHost& op) override {
    begin("ReceiveFromHost ({} tokens, {} each of {} experts)", op.round);
    launch_receive(queue_, op);
  }

  void run(const ConvertExperts& op) override {
    const FfnShape& shape = op.weights->shape();
    queue_.begin_op("ConvertExperts ({} of hidden {}, width {})", op.count, shape.hidden,
                    shape.width);
    if (!is_blocked(shape.format) && !shape.up_format && !shape.down_format)
      return launch_convert(queue_, op);
    // Both sides hold these in the same panels, one expert after another.
    const std::span<std::byte> own = op.weights->memory_of(op.first).at(0);
    SHOAL_CHECK(std::ssize(own) == op.bytes_each);
    with_main_stream([&](cudaStream_t main) {
      check_cuda(cudaMemcpyAsync(op.to_panels ? op.panels : own.data(),
                                 op.to_panels ? own.data() : op.panels, op.count * op.bytes_each,
                                 cudaMemcpyDefault, main),
                 "copying experts");
    });
  }

  // A wait is for the event's last record before the call, so one event serves every upload.
  void upload_aside(int64_t stage, std::byte* device,
                    std::span<const std::span<std::byte>> host) override {
    SHOAL_CHECK(!queue_.is_capturing());
    queue_.begin_op("an upload of {} experts", std::ssize(host));
    with_main_stream([&](cudaStream_t main) {
      constexpr const char* kDoing = "streaming experts to the GPU";
      check_cuda(cudaStreamWaitEvent(uploads_.get(), released_.at(stage).get(), 0), kDoing);
      for (const std::span<std::byte> piece : host) {
        check_cuda(
            cudaMemcpyAsync(device, piece.data(), piece.size(), cudaMemcpyDefault, uploads_.get()),
            kDoing);
        device += piece.size();
      }
      check_cuda(cudaEventRecord(uploaded_.get(), uploads_.get()), kDoing);
      check_cuda(cudaStreamWaitEvent(main, uploaded_.get(), 0), kDoing);
    });
  }

  // The next kernel is then no dependent launch, and so cannot load converted weights early.
  void release(int64_t stage) override {
    with_main_stream([&](cudaStream_t main) {
      Event& event = released_[stage];
      if (!event) event = make_event();
      check_cuda(cudaEventRecord(event.get(), main), "recording an event");
    });
  }

 private:
  void begin(const char* format, const HostRound& round) {
    queue_.begin_op(format, round.call.slots.shape[0], round.call.slots.shape[1], round.count);
  }

  void with_main_stream(const std::function<void(cudaStream_t)>& call) {
    queue_.launch_library([&](void* stream) { call(static_cast<cudaStream_t>(stream)); });
  }

  Queue& queue_;
  std::shared_ptr<CUstream_st> uploads_;
  Event uploaded_;
  std::map<int64_t, Event> released_;  // By stage.
};

}  // namespace

std::unique_ptr<OffloadOps> make_offload_ops(Queue& queue) {
  return std::make_unique<CudaOffloadOps>(queue);
}

}  // namespace shoal::cuda
