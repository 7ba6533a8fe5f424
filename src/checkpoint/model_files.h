#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/config.h"

namespace sluice {

namespace gguf {
class File;
}

// The small files that describe a model, by their Hugging Face names. A GGUF file stands for a folder with config.json,
// generation_config.json, tokenizer.json and tokenizer_config.json, which are made from its metadata. A folder's
// tokenizer.json may likewise be made from the files of another kind of tokenizer.
class ModelFiles {
 public:
  // A folder or a GGUF file, as locate_model gives.
  explicit ModelFiles(std::filesystem::path path);

  bool has(std::string_view name) const;
  std::string read(std::string_view name) const;

  // What a message calls the file.
  std::string label(std::string_view name) const;

  // `overrides` are as Config describes.
  Config config(std::string_view name = "config.json", std::string_view overrides = {}) const;

  const std::filesystem::path& path() const { return path_; }
  const std::shared_ptr<const gguf::File>& gguf() const { return gguf_; }  // null for a folder

 private:
  std::filesystem::path path_;
  std::shared_ptr<const gguf::File> gguf_;
};

}  // namespace sluice
