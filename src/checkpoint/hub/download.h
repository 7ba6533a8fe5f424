#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/settings.h"

namespace sluice::hub {

// One file of a repository, as it lies in the cache.
struct Blob {
  std::string name;   // in the repository
  std::string route;  // from which it is downloaded
  int64_t size;
  std::string hash;  // in hex: SHA-256 of a large file, else Git's SHA-1 of the blob
  std::filesystem::path path, lock;
};

// Downloads those of `blobs` that the cache lacks, several at once. Each resumes what an earlier try left, is checked
// against its hash, and holds the lock that huggingface_hub takes for it.
void download(const Settings& settings, std::vector<Blob> blobs);

}  // namespace sluice::hub
