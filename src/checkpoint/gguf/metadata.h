#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace sluice::gguf {

// A file's settings for its architecture, by their keys without its name, and what its tensors show.
class Metadata {
 public:
  explicit Metadata(const File& file) : file_(file), architecture_(file.text("general.architecture")) {}

  const File& file() const { return file_; }
  std::string_view architecture() const { return architecture_; }
  std::string key(std::string_view name) const { return std::string(architecture_).append(".").append(name); }

  bool has(std::string_view name) const { return file_.has(key(name)); }
  int integer(std::string_view name, std::optional<int> fallback = {}) const {
    return file_.integer(key(name), fallback);
  }
  double number(std::string_view name) const { return file_.number(key(name)); }

  // Without the layers that only a drafter uses.
  int layers() const;

  // Of a setting that may have a value for each layer, or one for all.
  std::vector<int> per_layer(std::string_view name) const;

  const Tensor* tensor(std::string_view name) const;
  const Tensor* tensor(int layer, std::string_view name) const;
  const Tensor* in_any_layer(std::string_view name) const;

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const { file_.refuse(key(name), problem); }

 private:
  const File& file_;
  std::string_view architecture_;
};

}  // namespace sluice::gguf
