#pragma once

#include <filesystem>
#include <string>

namespace shoal {

// The file's bytes. Throws an Error that names the file.
std::string read_file(const std::filesystem::path& path);

}  // namespace shoal
