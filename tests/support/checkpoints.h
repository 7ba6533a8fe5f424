#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

// Tests run in the repository's root.
namespace sluice::test {

// A folder that holds the config.json of a published model, and no weights.
inline std::filesystem::path published_config(std::string_view name) {
  return std::filesystem::path("tests/data/models") / name;
}

// Those of all the language models.
inline std::vector<std::filesystem::path> published_configs() {
  std::vector<std::filesystem::path> folders;
  for (const std::filesystem::path& folder : std::filesystem::directory_iterator(published_config(""))) {
    if (exists(folder / "config.json")) folders.push_back(folder);
  }
  return folders;
}

// A tiny trained checkpoint that the repository holds: qwen3_5-moe-nvfp4 or qwen3-nvfp4a16.
inline std::filesystem::path bundled_checkpoint(std::string_view name) {
  return std::filesystem::path("tests/data/checkpoints") / name;
}

// Any tiny trained checkpoint or GGUF file. Those that are not bundled lie beside the repository, if anywhere.
inline std::optional<std::filesystem::path> find_checkpoint(std::string_view name) {
  for (const auto& folder : {bundled_checkpoint(name), std::filesystem::path("../shared/checkpoints") / name}) {
    if (std::filesystem::exists(folder / "config.json")) return folder;
  }
  const auto file = std::filesystem::path("../shared/checkpoints/gguf") / (std::string(name) + ".gguf");
  return std::filesystem::exists(file) ? std::optional(file) : std::nullopt;
}

}  // namespace sluice::test
