#pragma once

#include "server/dialects/common/fields.h"

namespace shoal::api {

// chat_template_kwargs, with what any API's fields say of thinking and its effort.
Json read_template_variables(const Field& body);

}  // namespace shoal::api
