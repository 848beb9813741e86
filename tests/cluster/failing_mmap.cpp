// Preloaded into a server, it refuses the thread named "rank 37" any device memory.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <string_view>

extern "C" void* mmap(void* address, size_t bytes, int protection, int flags, int file,
                      off_t offset) noexcept {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  if ((flags & MAP_NORESERVE) != 0 && std::string_view(name.data()) == "rank 37") {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return std::bit_cast<void*>(syscall(SYS_mmap, address, bytes, protection, flags, file, offset));
}
