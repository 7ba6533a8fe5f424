#pragma once

#include <filesystem>
#include <string>

namespace sluice::hub {

// What huggingface_hub's environment variables and token file ask for.
struct Settings {
  static Settings from_environment();

  std::string endpoint;  // without a trailing slash
  std::string token;
  std::filesystem::path cache;
  bool offline;
  int metadata_timeout;  // seconds without a byte
  int download_timeout;
  std::string ca_file, ca_folder;  // empty: libcurl's own
};

}  // namespace sluice::hub
