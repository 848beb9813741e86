// The module's one export.

#include "bench/gpu/peers/cases.h"
#include "bench/gpu/peers/stream.h"

namespace shoal::bench {
namespace {

std::vector<Peer> peers_of(const DenseCase& work) {
  const std::string type = work.fp8 ? "FP8" : "BF16";
  return {{"DeepGEMM-" + type, [=] { return time_deep_gemm(work); }},
          {"cuBLASLt-" + type, [=] { return time_cublas(work); }}};
}

std::vector<Peer> peers_of(const GroupedCase& work) {
  return {{"DeepGEMM-contiguous", [=] { return time_deep_gemm(work, Form::kContiguous); }},
          {"DeepGEMM-masked", [=] { return time_deep_gemm(work, Form::kMasked); }}};
}

std::vector<Peer> peers_of(const IndexCase& work) {
  return {{"DeepGEMM-index", [=] { return time_deep_gemm(work); }}};
}

std::vector<Peer> peers_of(const PrefillCase& work) {
  return {{"FlashInfer", [=] { return time_flashinfer(work); }}};
}

std::vector<Peer> peers_for(const PeerCase& work) {
  return std::visit([](const auto& one) { return peers_of(one); }, work);
}

}  // namespace

extern "C" const PeersModule shoal_peers_module{peers_for, lost_gpu};

}  // namespace shoal::bench
