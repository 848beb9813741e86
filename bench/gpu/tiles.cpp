// Times dense GEMMs with every cut that the back end weighs, and fits its table of costs to them.

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "bench/gpu/arrays.h"
#include "bench/gpu/sections.h"
#include "compute/cuda/cuda_module.h"
#include "compute/cuda/sm90/gemm/choice.h"

namespace shoal::bench {
namespace {

using cuda::GemmCosts;
using cuda::GemmCut;

struct Timing {
  GemmCut cut;
  double ns = 0;
};

struct Sweep {
  struct Case {
    cuda::GemmSize size;
    std::vector<Timing> timings;

    double best_ns() const { return std::ranges::min(timings, {}, &Timing::ns).ns; }
  };

  int multiprocessors = 0;
  std::vector<Case> cases;

  // The chosen cut's time over the best one's.
  double loss_of(const Case& tried, const GemmCosts& costs) const {
    const GemmCut chosen = choose_cut(tried.size, multiprocessors, costs);
    return std::ranges::find(tried.timings, chosen, &Timing::cut)->ns / tried.best_ns();
  }

  // A bad choice matters most, and the times of cuts that are far from the best least.
  double error_of(const GemmCosts& costs) const {
    constexpr double kChoiceWeight = 25;
    double sum = 0;
    for (const Case& tried : cases) {
      sum += kChoiceWeight * std::pow(std::log(loss_of(tried, costs)), 2);
      for (const auto& [cut, ns] : tried.timings) {
        const double miss = std::log(predict_ns(tried.size, cut, multiprocessors, costs) / ns);
        sum += miss * miss * tried.best_ns() / ns;
      }
    }
    return sum;
  }

  // By changing one constant at a time, in ever smaller steps.
  GemmCosts fit(GemmCosts costs) const {
    std::vector constants{&costs.launch_ns, &costs.memory_ns};
    for (cuda::TileCost& row : costs.tiles) {
      constants.insert(constants.end(), {&row.step_ns, &row.tile_ns, &row.join_ns, &row.span_ns});
    }
    double least = error_of(costs);
    for (int round = 0; round < 100; ++round) {
      const float step = 1 + 0.3F * std::pow(0.96F, static_cast<float>(round));
      for (float* constant : constants) {
        for (const float factor : {step, 1 / step}) {
          const float before = std::exchange(*constant, *constant * factor);
          const double error = error_of(costs);
          if (error >= least) *constant = before;
          least = std::min(least, error);
        }
      }
    }
    return costs;
  }

  void print_loss(std::string_view name, const GemmCosts& costs) const {
    double logarithms = 0;
    double worst = 1;
    for (const Case& tried : cases) {
      const double loss = loss_of(tried, costs);
      logarithms += std::log(loss);
      worst = std::max(worst, loss);
    }
    fmt::print("{} chooses cuts that take {:.3f} times the best one's time, and {:.2f} at worst\n",
               name, std::exp(logarithms / static_cast<double>(cases.size())), worst);
  }
};

void print_case(const Sweep::Case& tried) {
  const cuda::GemmSize& size = tried.size;
  fmt::print("N {}, {} steps, M {}, us:", size.columns, size.steps, size.rows);
  for (const auto& [cut, ns] : tried.timings) {
    fmt::print(" {}x{}{}/{}={:.2f}", cut.tile.rows, cut.tile.columns, cut.paired ? "x2" : "",
               cut.spans(size.steps), ns / 1e3);
  }
  fmt::print("\n");
}

void print_table(const GemmCosts& costs) {
  for (const auto& [tile, paired, step_ns, tile_ns, join_ns, span_ns] : costs.tiles) {
    fmt::print("{{{{{}, {}}}, {}, {:.0f}, {:.0f}, {:.0f}, {:.0f}}},\n", tile.rows, tile.columns,
               paired, step_ns, tile_ns, join_ns, span_ns);
  }
  fmt::print("{:.0f}, {:.0f}\n", costs.launch_ns, costs.memory_ns);
}

}  // namespace

// Inputs come rounded, as a norm leaves them.
void sweep_tiles(const Stopwatch& watch) {
  constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
  const GpuOptions& options = watch.options();
  GemmCut forced;
  const auto device = open_cuda_device(options.module, 0, {.forced_cut = &forced});
  device->reserve({.max_tokens = 4096, .hidden = 7168, .matrices = {{{512}, 16384, kFp8}}});
  Sweep sweep{cuda_memory(options.module, 0).multiprocessors};
  for (MatrixShape shape : options.cases<MatrixShape>({{{512}, 7168, kFp8},
                                                       {{2048}, 7168, kFp8},
                                                       {{4096}, 7168, kFp8},
                                                       {{3072}, 1536, kFp8},
                                                       {{7168}, 2048, kFp8},
                                                       {{24576}, 1536, kFp8},
                                                       {{7168}, 16384, kFp8},
                                                       {{256}, 7168}})) {
    shape.columns = options.size(shape.columns, 1024);
    Arrays arrays(*device);
    std::vector<const Matrix*> copies(watch.cold_copies(device->sizing().packed_bytes(shape)));
    for (const Matrix*& copy : copies) copy = arrays.weights(shape);
    for (const int64_t rows : options.cases<int64_t>({1, 32, 128, 384, 1024, 4096})) {
      Linear op{.in = arrays.random<2>(DType::kBF16, {rows, shape.columns}),
                .out = arrays.zeros<2>(DType::kBF16, {rows, shape.rows()}),
                .rounded = {
                    arrays.random<2>(DType::kFp8, {rows, shape.columns}).as<Fp8>(),
                    arrays.random<2>(DType::kF32, {rows, shape.columns / kFp8Block}).as<float>()}};
      const auto run = [&](int64_t copy) {
        op.weight = copies[copy];
        device->ops().run(op);
      };
      Sweep::Case& tried = sweep.cases.emplace_back(
          cuda::GemmSize{rows, shape.rows(), steps_of(cuda::layout_of(shape)), 1, true});
      for_each_cut(tried.size, sweep.multiprocessors, [&](const GemmCut& cut) {
        forced = cut;
        tried.timings.push_back({cut, 1e9 * watch.time(*device, std::ssize(copies), run, 1)[0]});
      });
      arrays.require_result(op.out);
      if (!options.rehearse) print_case(tried);
    }
  }
  const GemmCosts fitted = sweep.fit(cuda::kGemmCosts);
  if (options.rehearse) return fmt::print("rehearsed the sweep of tiles\n");
  sweep.print_loss("the build's table", cuda::kGemmCosts);
  sweep.print_loss("the table below", fitted);
  print_table(fitted);
}

}  // namespace shoal::bench
