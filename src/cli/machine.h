#pragma once

#include <cstdint>
#include <filesystem>

namespace shoal {

// `root` is where /proc and /sys are found.

// Memory that this process could take now: the host's, within every cgroup above it.
int64_t available_memory_bytes(const std::filesystem::path& root = "/");

// Physical cores that it may run on, within its cgroups' quota. At least 1.
int available_cores(const std::filesystem::path& root = "/");

std::string host_name();

// Raises the soft limit on open files to the hard one, since every client takes a descriptor.
void raise_descriptor_limit();

}  // namespace shoal
