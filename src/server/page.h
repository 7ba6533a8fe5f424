#pragma once

#include "server/http.h"

namespace sluice::server {

// The built-in chat page.
http::Response page_response();

}  // namespace sluice::server
