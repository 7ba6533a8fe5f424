#include "server/page.h"

namespace sluice::server {
namespace {

constexpr const char* kHtml =
#include "page.inc"
    ;

// The browser then loads nothing from elsewhere, turns no string into markup, and lets no other site frame the page.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

}  // namespace

http::Response page_response() {
  return {.content_type = "text/html; charset=utf-8", .headers = {{"Content-Security-Policy", kPolicy}}, .body = kHtml};
}

}  // namespace sluice::server
