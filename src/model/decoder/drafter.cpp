#include "model/decoder/drafter.h"

#include "model/decoder/decoder.h"

namespace shoal {

void Drafter::logits(const Decoder& decoder, const Pass& pass, View<const int32_t, 1> every_row,
                     std::span<const int64_t> group_rows) const {
  decoder.logits(pass.ops, pass.comm, pass.space, pass.live(every_row), group_rows);
}

void declare_feature_calls(int64_t hidden, Workload& workload) {
  if (workload.snapshots == 0)
    add_call(workload.merges, {std::max<int64_t>(workload.streams, 1), hidden});
}

}  // namespace shoal
