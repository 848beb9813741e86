#pragma once

namespace shoal::bench {

// The most that some threads can do, with the machine's widest vectors. Each is the best of many
// tries, so a disturbed try cannot flatter a ratio.
struct Ceilings {
  double bytes_per_second = 0;  // Reading memory, in the best of several patterns.
  double flops = 0;             // FP32 multiply-adds, each counted as two.
};

Ceilings measure_ceilings(int threads);

}  // namespace shoal::bench
