#include "runtime/engine/load_cost_model.h"

#include <gtest/gtest.h>

namespace shoal {
namespace {

TEST(LoadCostModel, APriceIsATiersTimeForAPageOverPrefills) {
  LoadCostModel model(16);
  model.record_copies(1000, 2);
  model.record_read(50, 2);
  EXPECT_EQ(model.prices().disk, 0);
  model.record_prefill(1600, 1);
  EXPECT_NEAR(model.prices().host, 0.2, 1e-9);
  EXPECT_NEAR(model.prices().disk, 4, 1e-9);
}

TEST(LoadCostModel, OneHiccupDoesNotCloseATier) {
  LoadCostModel model(16);
  model.record_prefill(1600, 0.01);
  model.record_read(4, 0.5);
  EXPECT_EQ(model.prices().disk, 0);
}

TEST(LoadCostModel, ATierThatWasSlowIsTriedAgainInTime) {
  LoadCostModel model(16);
  model.record_read(0, 8);
  int seconds = 0;
  do {
    model.record_prefill(1600, 1);
  } while (++seconds < 1000 && model.prices().disk >= 1);
  EXPECT_NEAR(seconds, 180, 1);
}

}  // namespace
}  // namespace shoal
