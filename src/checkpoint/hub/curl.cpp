#include "checkpoint/hub/curl.h"

#include <dlfcn.h>

#include "base/error.h"

namespace sluice::hub {

void* Curl::address_of(const char* name) {
  static void* const library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  void* address = library != nullptr ? dlsym(library, name) : nullptr;
  if (address == nullptr) fail("downloading needs libcurl.so.4; install it (apt install libcurl4)");
  return address;
}

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

void set_common_options(CURL* handle, const Settings& settings) {
  const auto set = [&](CURLoption option, auto value) { curl().set(handle, option, value); };
  set(CURLOPT_USERAGENT, "sluice/" SLUICE_VERSION);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_FAILONERROR, 1L);
  if (!settings.ca_file.empty()) set(CURLOPT_CAINFO, settings.ca_file.c_str());
  if (!settings.ca_folder.empty()) set(CURLOPT_CAPATH, settings.ca_folder.c_str());
}

}  // namespace sluice::hub
