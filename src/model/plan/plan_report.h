#pragma once

#include <nlohmann/json.hpp>

#include "model/plan/plan.h"

namespace shoal {

// Labelled lines: the layout, and each limit as resolved.
std::vector<std::pair<std::string, std::string>> describe_layout(const MemoryPlan& plan);
std::string memory_summary(const MemoryPlan& plan);  // One line.

// How many requests of this length fit at once.
std::string capacity_text(const MemoryPlan& plan, int64_t request_length);
std::string plan_text(const MemoryPlan& plan, int64_t request_length);
nlohmann::ordered_json plan_json(const MemoryPlan& plan, int64_t request_length);

// "1,234,567"
std::string grouped(int64_t number);

}  // namespace shoal
