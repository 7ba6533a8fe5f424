#include "checkpoint/hub/settings.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <optional>

#include "base/ascii.h"
#include "base/env.h"
#include "base/error.h"
#include "base/file.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = env(name)) return value;
  }
  return std::nullopt;
}

fs::path path_setting(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = first_set(names).value_or(fallback.string());
  const bool in_home = path == "~" || path.starts_with("~/");
  return in_home ? env("HOME").value_or(".") + path.substr(1) : path;
}

bool flag_setting(std::initializer_list<const char*> names) {
  const std::string value = lower_case(first_set(names).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

int seconds_setting(const char* name) {
  constexpr int64_t kDay = 86'400;
  const std::string value = env(name).value_or("10");
  int64_t seconds = 0;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, seconds).ptr != end || seconds <= 0) {
    fail("{} must be a positive whole number of seconds, not \"{}\"", name, value);
  }
  return static_cast<int>(std::min(seconds, kDay));
}

std::string read_token(const fs::path& home) {
  std::optional<std::string> token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, home / "token");
  if (std::error_code unreadable; !token && fs::is_regular_file(file, unreadable)) token = read_text(file);
  std::string clean = token.value_or("");
  std::erase_if(clean, [](unsigned char byte) { return byte <= ' '; });  // a line break would end the header
  return clean;
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home = path_setting({"HF_HOME"}, path_setting({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = env("HF_ENDPOINT").value_or("https://huggingface.co");
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://");
  }
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {.endpoint = endpoint,
          .token = flag_setting({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}) ? "" : read_token(home),
          .cache = path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .offline = flag_setting({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .metadata_timeout = seconds_setting("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = seconds_setting("HF_HUB_DOWNLOAD_TIMEOUT"),
          .ca_file = first_set({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}).value_or(""),
          .ca_folder = env("SSL_CERT_DIR").value_or("")};
}

}  // namespace sluice::hub
