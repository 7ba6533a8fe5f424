#pragma once

#include <chrono>
#include <filesystem>
#include <stop_token>
#include <string>
#include <vector>

namespace sluice::image {

constexpr size_t kMaxFileBytes = size_t{32} << 20;

// Where a request may take images from. The first two are named after vLLM's flags.
struct SourceOptions {
  // HOST or HOST:PORT, which may then be at any address. If there are none, every host at a public address.
  std::vector<std::string> allowed_media_domains;
  std::filesystem::path allowed_local_media_path;               // empty: no file
  std::chrono::milliseconds timeout = std::chrono::seconds(5);  // of a download, with its redirects
};

// The bytes behind a data:, http:, https: or file: URL. Throws Error.
std::string read_url(const std::string& url, const SourceOptions& options, const std::stop_token& stop);

}  // namespace sluice::image
