#include "runtime/runner/adapter_slots.h"

#include <algorithm>

namespace shoal {
namespace {

void store(std::span<const float> values, DType type, std::byte* to) {
  if (type == DType::kF32) {
    std::ranges::copy(values, reinterpret_cast<float*>(to));
  } else {
    SHOAL_CHECK(type == DType::kBF16);
    std::ranges::transform(values, reinterpret_cast<BF16*>(to),
                           [](float value) { return to_bf16(value); });
  }
}

}  // namespace

// All of a target's matrices have one rank, so those with less are padded with zeros.
void fill_slot(const AdapterMemory& memory, int64_t slot, Adapter& adapter, const HeldExperts& held,
               Device& device) {
  if (memory.targets.empty()) return;
  std::vector<int32_t> ranks;
  for (const auto& [site, most, factors] : memory.targets) {
    const std::vector<Adapter::Share> shares =
        adapter.read(site, site.expert_slots > 0 ? held[site.layer] : std::span<const int32_t>());
    ranks.push_back(static_cast<int32_t>(adapter.rank_at(site)));
    if (ranks.back() == 0) continue;
    const int64_t bytes = factors.shape[2] * size_of(factors.type);
    std::vector<std::byte> host(shares.size() * bytes);
    for (int64_t matrix = 0; matrix < std::ssize(shares); ++matrix) {
      std::byte* own = &host[matrix * bytes];
      store(shares[matrix].down, factors.type, own);
      store(shares[matrix].up, factors.type,
            own + most * site.own_columns.count * size_of(factors.type));
      device.upload(factors.rows(matrix, 1).slice(1, slot, 1).data, own, bytes);
    }
    wait_for(device);
  }
  device.upload(memory.ranks[slot].data, ranks.data(),
                std::ssize(ranks) * int64_t{sizeof(int32_t)});
  wait_for(device);
}

}  // namespace shoal
