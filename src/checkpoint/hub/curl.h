#pragma once

#include <curl/curl.h>

#include "base/library.h"
#include "checkpoint/hub/settings.h"

namespace sluice::hub {

// libcurl's functions. It is loaded when first needed, since it brings some thirty other libraries.
class Curl {
  Library library_{"libcurl.so.4", "downloading needs libcurl.so.4; install it (apt install libcurl4)"};

 public:
  Curl() { static_cast<decltype(&curl_global_init)>(library_["curl_global_init"])(CURL_GLOBAL_DEFAULT); }

  decltype(&curl_easy_init) init = library_["curl_easy_init"];
  decltype(&curl_easy_cleanup) cleanup = library_["curl_easy_cleanup"];
  decltype(&curl_easy_setopt) set = library_["curl_easy_setopt"];
  decltype(&curl_easy_perform) perform = library_["curl_easy_perform"];
  decltype(&curl_easy_getinfo) info = library_["curl_easy_getinfo"];
  decltype(&curl_easy_strerror) describe = library_["curl_easy_strerror"];
  decltype(&curl_url) url = library_["curl_url"];
  decltype(&curl_url_cleanup) url_cleanup = library_["curl_url_cleanup"];
  decltype(&curl_url_set) url_set = library_["curl_url_set"];
  decltype(&curl_url_get) url_get = library_["curl_url_get"];
  decltype(&curl_free) free = library_["curl_free"];
};

// Throws Error if the library is missing.
const Curl& curl();

// Names the program, fails on a status of 400 or more, and trusts the certificates of `settings`. Sets no token.
void set_common_options(CURL* handle, const Settings& settings);

}  // namespace sluice::hub
