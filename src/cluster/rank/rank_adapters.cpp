#include "cluster/rank/rank_adapters.h"

namespace shoal {

std::unique_ptr<Adapter> RankAdapters::read(const std::string& path) const {
  const ModelFiles files(call_.options.model, call_.environment);
  return std::make_unique<Adapter>(files.adapter_folder(path), rank_.plan().model,
                                   rank_.plan().adapters);
}

std::string RankAdapters::check(const CheckAdapter& order) {
  std::unique_ptr<Adapter> adapter = read(order.path);
  const std::scoped_lock lock(mutex_);
  checked_ = std::move(adapter);
  return checked_->identity();
}

void RankAdapters::install(const InstallAdapter& order) {
  const std::scoped_lock lock(mutex_);
  const auto is_wanted = [&](const std::unique_ptr<Adapter>& adapter) {
    return adapter && adapter->identity() == order.identity;
  };
  std::unique_ptr<Adapter>& own = in_slot_[order.slot];
  if (is_wanted(checked_)) own = std::move(checked_);
  if (!is_wanted(own)) own = read(order.path);
  if (!is_wanted(own))
    throw invalid(fmt::format("{} now holds another adapter", order.path),
                  "save each adapter to a new folder");
  rank_.install(*own, order.slot);
}

}  // namespace shoal
