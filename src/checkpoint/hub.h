#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace sluice {

struct HubOptions {
  std::string revision = "main";
  std::filesystem::path download_dir;  // empty: the standard Hugging Face cache
  bool weights = true;                 // false fetches only configs, tokenizer and template, or the GGUF file with them

  // The folders to fetch from a release in diffusers' layout. Without any, such a release is refused.
  struct Part {
    std::string folder;
    bool weights = true;
  };
  std::vector<Part> parts;

  // Gets the folder before any weights are downloaded, when all else is in it. Throws Error if they would be of no use.
  std::function<void(const std::filesystem::path&)> check;
};

// The folder or file of `model`, which is a path or a hub id. Either may end in a colon and the tag of a GGUF file, as
// org/repo:Q4_K_M does, and an id in a colon and the path of a safetensors file. Downloads what the cache lacks.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options = {});

}  // namespace sluice
