#pragma once

// Each throws an Error that names the tensor, if it finds a value that no weight may have.

#include <span>
#include <string>

#include "compute/ops/weights.h"

namespace shoal {

void require_finite(const std::string& name, std::span<const float> vector);
void require_ids(const std::string& name, std::span<const float> ids, int64_t limit);
void require_finite_values(const std::string& name, const MatrixSource& matrix);

}  // namespace shoal
