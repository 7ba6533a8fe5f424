#pragma once

#include <curl/curl.h>

#include "checkpoint/hub/settings.h"

namespace sluice::hub {

// libcurl's functions. It is loaded when first needed, since it brings some thirty other libraries.
class Curl {
  static void* address_of(const char* name);

  template <typename Function>
  static Function* symbol(const char* name) {
    return reinterpret_cast<Function*>(address_of(name));
  }

 public:
  Curl() { symbol<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT); }

  decltype(&curl_easy_init) init = symbol<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_cleanup) cleanup = symbol<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  decltype(&curl_easy_setopt) set = symbol<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = symbol<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_getinfo) info = symbol<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_strerror) describe = symbol<decltype(curl_easy_strerror)>("curl_easy_strerror");
  decltype(&curl_url) url = symbol<decltype(curl_url)>("curl_url");
  decltype(&curl_url_cleanup) url_cleanup = symbol<decltype(curl_url_cleanup)>("curl_url_cleanup");
  decltype(&curl_url_set) url_set = symbol<decltype(curl_url_set)>("curl_url_set");
  decltype(&curl_url_get) url_get = symbol<decltype(curl_url_get)>("curl_url_get");
  decltype(&curl_free) free = symbol<decltype(curl_free)>("curl_free");
};

// Throws Error if the library is missing.
const Curl& curl();

// Names the program, fails on a status of 400 or more, and trusts the certificates of `settings`. Sets no token.
void set_common_options(CURL* handle, const Settings& settings);

}  // namespace sluice::hub
