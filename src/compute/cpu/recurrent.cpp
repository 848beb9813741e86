#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {

void CpuOps::run(const MixSnapshots& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }
void CpuOps::run(const Gate& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }
void CpuOps::run(const MergeRows& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }
void CpuOps::run(const ShortConv& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }
void CpuOps::run(const DeltaRule& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }

}  // namespace shoal::cpu
