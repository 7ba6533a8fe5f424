#include "checkpoint/model_files.h"

#include "base/error.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/tokenizers/folder.h"

namespace sluice {
namespace {

using Translation = std::string (*)(const gguf::File&);

Translation translation_of(const gguf::File& file, std::string_view name) {
  if (name == "config.json") return gguf::config_json;
  if (name == "generation_config.json") return gguf::generation_config_json;
  if (name == "modules.json" && gguf::declares_pooling(file)) return gguf::modules_json;
  if (name == "1_Pooling/config.json" && gguf::declares_pooling(file)) return gguf::pooling_json;
  if (!file.has("tokenizer.ggml.tokens")) return nullptr;
  if (name == "tokenizer_config.json") return gguf::tokenizer_config_json;
  return name == "tokenizer.json" ? gguf::tokenizer_json : nullptr;
}

bool is_translated(const std::filesystem::path& folder, std::string_view name) {
  return name == "tokenizer.json" && !exists(folder / name) && tokenizers::has_other_files(folder);
}

}  // namespace

ModelFiles::ModelFiles(std::filesystem::path path) : path_(std::move(path)) {
  if (is_regular_file(path_)) gguf_ = std::make_shared<const gguf::File>(path_);
}

bool ModelFiles::has(std::string_view name) const {
  return gguf_ ? translation_of(*gguf_, name) != nullptr : exists(path_ / name) || is_translated(path_, name);
}

std::string ModelFiles::read(std::string_view name) const {
  if (!gguf_) return is_translated(path_, name) ? tokenizers::translate_folder(path_) : read_text(path_ / name);
  if (!has(name)) fail("{} holds nothing that stands for {}", path_.string(), name);
  return translation_of(*gguf_, name)(*gguf_);
}

std::string ModelFiles::label(std::string_view name) const {
  const bool translated = gguf_ || is_translated(path_, name);
  return translated ? sluice::format("{}, read as {}", path_.string(), name) : (path_ / name).string();
}

Config ModelFiles::config(std::string_view name, std::string_view overrides) const {
  return Config::parse(read(name), label(name), overrides);
}

}  // namespace sluice
