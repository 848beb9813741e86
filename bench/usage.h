#pragma once

namespace shoal::bench {

// Multiply-adds, each counted as two, by the type of their weights.
struct Operations {
  double floats = 0;
  double int8 = 0;
  double int4 = 0;

  double total() const { return floats + int8 + int4; }
};

// The work that the model needs, from the ops' true shapes: padding and masked scores count for
// nothing, and a weight counts once a call.
struct Usage {
  double seconds = 0;
  Operations operations;
  double weight_bytes = 0;

  Usage& operator+=(const Usage& other) {
    seconds += other.seconds;
    operations.floats += other.operations.floats;
    operations.int8 += other.operations.int8;
    operations.int4 += other.operations.int4;
    weight_bytes += other.weight_bytes;
    return *this;
  }
};

}  // namespace shoal::bench
