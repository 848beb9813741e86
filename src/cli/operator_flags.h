#pragma once

#include "api/access.h"
#include "api/monitoring_options.h"
#include "cli/arguments.h"

namespace shoal {

// The flags for keys, metrics and the request log, typed and checked.
api::Keys read_keys(const Arguments& arguments);
api::MonitoringOptions read_monitoring(const Arguments& arguments);

}  // namespace shoal
