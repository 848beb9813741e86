#pragma once

#include "apps/router/router_context.h"

namespace shoal::router {

// Sends a request to every worker, and lists their statuses. Its own status is the worst of them.
ReplyPtr broadcast(RouterContext& context, const http::Request& request, const http::Wake& wake);
// The same, and the reply has the fields of one server's too. With no worker it throws an Error.
ReplyPtr change_models(RouterContext& context, const http::Request& request,
                       const http::Wake& wake);

}  // namespace shoal::router
