#pragma once

// What gpu_bench and the peers' module share. The module has its own stream and arrays on GPU 0.

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace shoal::bench {

// [rows, k] times [n, k], from BF16 to BF16.
struct DenseCase {
  int64_t rows, n, k;
  bool fp8;
};

// Both GEMMs of `groups` FP8 experts, which have `rows` each.
struct GroupedCase {
  int64_t groups, rows, hidden, width;
};

// One query for each sequence.
struct IndexCase {
  std::vector<int64_t> lengths;
  int64_t heads, width, page_size;
};

// One causal MLA prompt.
struct PrefillCase {
  int64_t heads, tokens;
  float softmax_scale;
};

using PeerCase = std::variant<DenseCase, GroupedCase, IndexCase, PrefillCase>;

struct PeerTime {
  std::string part;     // Such as "GEMM alone". It is empty for the whole of the case.
  std::string setting;  // The fastest that was tried.
  std::vector<double> seconds;
};

struct Peer {
  std::string name;
  // Throws if the peer is missing, fails or gives a wrong result.
  std::function<std::vector<PeerTime>()> time;
};

// What the module exports, under the name kPeersSymbol.
struct PeersModule {
  std::vector<Peer> (*peers_for)(const PeerCase& work);
  // Whether a kernel has faulted or hung, after which this process cannot use the GPU.
  bool (*lost_gpu)();
};

inline constexpr const char* kPeersSymbol = "shoal_peers_module";

}  // namespace shoal::bench
