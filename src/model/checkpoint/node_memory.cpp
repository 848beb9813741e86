#include "model/checkpoint/node_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "compute/ops/fabric.h"
#include "model/checkpoint/in_parallel.h"

namespace shoal {
namespace {

constexpr int64_t kTablePieceBytes = 16 * kMiB;

Error no_table_memory(int64_t bytes) {
  const int reason = errno;
  return failure(
      fmt::format("cannot get {} of shared host memory for an n-gram table: {}",
                  format_bytes(bytes), system_message(reason)),
      "free host memory or raise its limit, and let a node's ranks see each other in /proc");
}

std::shared_ptr<std::byte> mapped_pages(int64_t bytes, int flags, int descriptor) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) throw no_table_memory(bytes);
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTDUMP);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

// A memfd has no name to leave behind, and the size of /dev/shm does not bound it.
std::shared_ptr<std::byte> read_for_node(const StoredTensor& tensor, const Readers& readers,
                                         Bootstrap* node) {
  const auto meet = [&](const std::string& mine) {
    return readers.ranks > 1 ? node->all_gather(mine)[0] : mine;
  };
  const bool makes = readers.rank == 0;
  int descriptor = makes ? memfd_create("n-gram table", MFD_CLOEXEC) : -1;
  const std::shared_ptr<void> closer(nullptr, [&](void*) { close(descriptor); });
  if (makes && (descriptor < 0 || ftruncate(descriptor, tensor.bytes) != 0))
    throw no_table_memory(tensor.bytes);
  const std::string path = meet(fmt::format("/proc/{}/fd/{}", getpid(), descriptor));
  if (!makes) descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) throw no_table_memory(tensor.bytes);
  const std::shared_ptr<std::byte> memory = mapped_pages(tensor.bytes, MAP_SHARED, descriptor);
  read_part(tensor, readers, memory.get());
  meet({});
  return memory;
}

void read_part(const StoredTensor& tensor, const Readers& readers, std::byte* whole) {
  const int64_t pieces = ceil_div(tensor.bytes, kTablePieceBytes);
  in_parallel(ceil_div(pieces, readers.ranks), readers.threads, [&](int64_t turn) {
    const int64_t first = (turn * readers.ranks + readers.rank) * kTablePieceBytes;
    if (first >= tensor.bytes) return;
    const auto bytes = static_cast<size_t>(std::min(kTablePieceBytes, tensor.bytes - first));
    tensor.file->read(tensor.offset + first, {whole + first, bytes});
  });
}

std::shared_ptr<std::byte> zero_pages(int64_t bytes) {
  return mapped_pages(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
}

}  // namespace shoal
