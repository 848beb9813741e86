// KV ports on device memory, through UCX's own CUDA module and a stand-in for the driver.

#include <gmock/gmock.h>

#include "cluster/other_rank.h"
#include "cluster/stand_in_driver.h"

// A port leaves UCX's objects to the end of the process.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:libuc"; }

namespace shoal::transfer {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::StartsWith;

// Its cache counts up from `first`.
struct GpuRank {
  explicit GpuRank(char first) {
    pool.address = stand_in::allocate_on_gpu(pool.bytes());
    const std::span<char> memory = stand_in::contents_of(pool.address);
    for (size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<char>(first + i % 101);
    PortOptions options{.ucx = {"lo", true}};
    options.on_connection = [this](const Lanes& chosen) {
      lanes = chosen;
      had_context = stand_in::has_context();
    };
    port.emplace(options, std::vector{pool});
  }

  Pool pool = sample_pool();
  Lanes lanes;
  bool had_context = false;  // On the port's thread.
  std::optional<KvPort> port;
};

void allow_transports(const char* list) {
  setenv("UCX_TLS", list, 1);  // NOLINT(concurrency-mt-unsafe): the process has one thread yet.
}

struct Route {
  const char* allowed;
  const char* lane;
  bool is_direct = false;
};

class GpuPort : public testing::TestWithParam<Route> {};

TEST_P(GpuPort, MovesPagesBetweenDeviceMemory) {
  allow_transports(GetParam().allowed);
  const OtherRank<GpuRank> source(7);
  GpuRank reader(0);
  ASSERT_EQ(pull_all(*reader.port, source.start()).get(), "");

  const std::span<char> memory = stand_in::contents_of(reader.pool.address);
  const size_t page_bytes = reader.pool.entries * reader.pool.entry_bytes;
  int64_t wrong = 0;
  for (size_t i = 0; i < memory.size(); ++i) {
    const bool is_reserved = i / page_bytes % reader.pool.pages == 0;
    wrong += memory[i] != static_cast<char>((is_reserved ? 0 : 7) + i % 101) ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_TRUE(reader.had_context);
  EXPECT_THAT(reader.lanes, Contains(StartsWith(GetParam().lane)));
  EXPECT_EQ(stand_in::bytes_read_from_peers(),
            GetParam().is_direct ? reader.pool.bytes() / (kPages + 1) * kPages : 0);
}

INSTANTIATE_TEST_SUITE_P(Routes, GpuPort,
                         testing::Values(Route{"tcp,cuda_copy", "tcp/lo"},
                                         Route{"posix,cma,tcp,cuda_copy", "posix/"},
                                         Route{"all", "cuda_ipc/", true}));

TEST(GpuTransports, AreRefusedWithoutOneThatReadsDeviceMemory) {
  allow_transports("sm,tcp");
  EXPECT_THAT([] { find_transports({"lo", true}); },
              testing::ThrowsMessage<Error>(HasSubstr("no cuda_copy transport")));
}

}  // namespace
}  // namespace shoal::transfer
