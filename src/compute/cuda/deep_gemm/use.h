#pragma once

namespace shoal {

// The kinds of call that DeepGEMM is to take, where it can.
struct DeepGemmUse {
  bool dense = false;
  bool experts = false;
  bool index = false;

  bool any() const { return dense || experts || index; }
};

}  // namespace shoal
