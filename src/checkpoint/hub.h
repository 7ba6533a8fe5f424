#pragma once

#include <filesystem>
#include <string>

namespace sluice {

struct HubOptions {
  std::string revision = "main";
  std::filesystem::path download_dir;  // empty: the standard Hugging Face cache
  bool weights = true;                 // false fetches only configs, tokenizer and template
};

// The folder of `model`, which is a path or a hub id. Downloads what the cache lacks.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options = {});

}  // namespace sluice
