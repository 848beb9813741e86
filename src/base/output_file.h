#pragma once

#include <filesystem>
#include <string_view>

namespace shoal {

// Throws an Error if save_file() would surely fail, so that a long job can find out first.
void check_can_write(const std::filesystem::path& path);

// Replaces the file whole, or throws an Error and leaves it as it was. A link is followed.
void save_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace shoal
