#include "runtime/engine/load_cost_model.h"

#include <algorithm>
#include <cmath>

namespace shoal {
namespace {

constexpr double kLeastSeconds = 1;
constexpr double kHalfLifeSeconds = 60;

}  // namespace

LoadPrices LoadCostModel::prices() const { return {price_of(host_), price_of(disk_)}; }

void LoadCostModel::record_prefill(int64_t tokens, double seconds) {
  add(compute_, static_cast<double>(tokens) / static_cast<double>(page_size_), seconds);
}

void LoadCostModel::add(Work& work, double pages, double seconds) {
  const double kept = std::exp2(-seconds / kHalfLifeSeconds);
  for (Work* each : {&compute_, &host_, &disk_}) *each = {kept * each->pages, kept * each->seconds};
  work = {work.pages + pages, work.seconds + seconds};
}

double LoadCostModel::price_of(const Work& tier) const {
  if (tier.seconds < kLeastSeconds || compute_.seconds == 0) return 0;
  return tier.seconds / std::max(tier.pages, 1.0) * compute_.pages / compute_.seconds;
}

}  // namespace shoal
