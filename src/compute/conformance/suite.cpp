#include "compute/conformance/suite.h"

#include "base/error.h"
#include "compute/reference/reference_device.h"

namespace shoal::conformance {

std::optional<Rig> Trial::open(const Workload& workload) {
  std::unique_ptr<Device> device = open_();
  try {
    device->sizing().check_supported(workload);
  } catch (const Error& error) {
    refusals.emplace_back(error.what());
    return std::nullopt;
  }
  ++opened;
  const Precision precision = precision_of(*device);
  return std::make_optional<Rig>(std::move(device), workload, precision);
}

void Trial::expect_like_reference(const Workload& workload, const Scenario& scenario) {
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  Rig reference(make_reference_device(), workload, rig->precision());
  compare(shape_, scenario(*rig), scenario(reference), mismatches);
}

void Trial::expect_replay_like_reference(const Workload& workload, const Scenario& first,
                                         const Scenario& second) {
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  rig->start_capture();
  first(*rig);
  rig->start_replay();
  Rig reference(make_reference_device(), workload, rig->precision());
  compare(shape_, second(*rig), second(reference), mismatches);
}

std::vector<Case> all_cases() {
  std::vector<Case> all;
  for (const auto list :
       {dense_cases, stream_cases, moe_cases, attention_cases, window_cases, index_cases,
        recurrent_cases, ngram_cases, low_rank_cases, sampling_cases}) {
    std::ranges::copy(list(), std::back_inserter(all));
  }
  return all;
}

}  // namespace shoal::conformance
