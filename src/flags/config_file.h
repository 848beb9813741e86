#pragma once

#include <filesystem>

#include "flags/command_line.h"

namespace shoal {

// A --config file's flags, with the values that a command line would give them. It throws an
// Error if the file cannot be read, and adds to `refusals` for each line that cannot.
GivenFlags read_config_file(const std::filesystem::path& file, const KnownFlags& flags,
                            Refusals& refusals);

}  // namespace shoal
