#pragma once

#include <string>
#include <utility>
#include <vector>

namespace shoal::bench {

// What each kind of work took in one round, in seconds, in the order of the table's rows.
using Costs = std::vector<std::pair<std::string, double>>;

}  // namespace shoal::bench
