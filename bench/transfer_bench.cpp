// Prints the bytes a second at which one process reads DeepSeek-R1's KV pages from another.
// cluster_bench.py runs it beside ucx_perftest.

#include <future>

#include "bench/process_pair.h"
#include "bench/timing.h"
#include "cluster/control/wire.h"
#include "cluster/transfer/kv_port.h"
#include "compute/cpu/cpu_device.h"

namespace shoal::bench {
namespace {

constexpr int64_t kPages = 64;  // A prompt of 4,096 tokens.

void read_pages(Bootstrap& bootstrap) {
  using namespace transfer;
  Pool pool{.layers = 61, .pages = kPages + 1, .entries = 64, .entry_bytes = 1152};
  while (std::ssize(pool.arrays) < pool.layers) pool.arrays.push_back(std::ssize(pool.arrays));
  pool.parts = {{.bytes = pool.entry_bytes}};
  const std::unique_ptr<Device> device = make_cpu_device({});
  const Buffer memory = device->allocate(pool.bytes());
  std::fill_n(memory.get(), pool.bytes(), static_cast<std::byte>(bootstrap.rank()));
  pool.address = std::bit_cast<uint64_t>(memory.get());
  KvPort port({.ucx = {"lo"}}, {pool});
  const auto source =
      wire::decode<RemotePools>(bootstrap.all_gather(wire::encode(port.remote_pools()))[1]);

  if (bootstrap.rank() == 0) {
    // No two pages are neighbours on both sides, so each of their layers is a read of its own.
    Pull pull = plan_pull(port.remote_pools(), {&source, 1}, 0);
    for (int64_t page = 1; page <= kPages; ++page) {
      pull.from_pages.push_back(static_cast<PageId>(page));
      pull.into_pages.push_back(static_cast<PageId>(kPages + 1 - page));
    }
    std::vector<double> seconds(7);
    for (double& trial : seconds) {
      std::promise<std::string> problem;
      trial = seconds_of([&] {
        port.pull(pull, [&](std::string text) { problem.set_value(std::move(text)); });
        if (const std::string text = problem.get_future().get(); !text.empty()) throw failure(text);
      });
    }
    SHOAL_CHECK(std::count(memory.get(), memory.get() + pool.bytes(), std::byte{1}) ==
                pull.bytes());
    fmt::print("{:.0f}\n", static_cast<double>(pull.bytes()) / median(seconds));
  }
  bootstrap.all_gather({});
}

}  // namespace
}  // namespace shoal::bench

int main() { return shoal::bench::run_in_two_processes(shoal::bench::read_pages); }
