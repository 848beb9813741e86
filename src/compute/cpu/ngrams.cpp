#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {

void CpuOps::run(const LookUpNgrams& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }
void CpuOps::run(const AddNgrams& /*op*/) { SHOAL_CHECK(false, "no kernel yet"); }

}  // namespace shoal::cpu
