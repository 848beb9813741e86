#pragma once

#include "runtime/scheduler/scheduler.h"

namespace shoal {

// Measures how long one group takes to compute a page, to load one from the host and to read one
// from disk. Measures fade as later work is timed, so a tier that was slow gets another try.
class LoadCostModel {
 public:
  explicit LoadCostModel(int64_t page_size) : page_size_(page_size) {}

  // A tier is free until it has been timed for long enough to tell its speed from a hiccup.
  LoadPrices prices() const;
  void record_prefill(int64_t tokens, double seconds);
  void record_copies(int64_t pages, double seconds) {
    add(host_, static_cast<double>(pages), seconds);
  }
  void record_read(int64_t pages, double seconds) {
    add(disk_, static_cast<double>(pages), seconds);
  }

 private:
  struct Work {
    double pages = 0;
    double seconds = 0;
  };

  void add(Work& work, double pages, double seconds);
  double price_of(const Work& tier) const;

  int64_t page_size_;
  Work compute_;
  Work host_;
  Work disk_;
};

}  // namespace shoal
