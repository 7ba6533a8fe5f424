#include "checkpoint/hub/curl.h"

namespace sluice::hub {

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
