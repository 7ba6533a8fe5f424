#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace sluice {

struct HubOptions {
  std::string revision = "main";
  std::filesystem::path download_dir;  // empty: the standard Hugging Face cache
  bool weights = true;                 // false fetches only configs, tokenizer and template

  // Gets the folder before any weights are downloaded, when all else is in it. Throws Error if they would be of no use.
  std::function<void(const std::filesystem::path&)> check;
};

// The folder of `model`, which is a path or a hub id. Downloads what the cache lacks.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options = {});

}  // namespace sluice
