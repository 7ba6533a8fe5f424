#pragma once

#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/file.h"

// What a GGUF file holds, as a Hugging Face release would hold it. Models therefore know one layout.
namespace sluice::gguf {

// The texts of the JSON files of these names.
std::string config_json(const File& file);
std::string generation_config_json(const File& file);
std::string tokenizer_config_json(const File& file);
std::string tokenizer_json(const File& file);

// sentence-transformers' modules.json and 1_Pooling/config.json, for a file that declares how it makes vectors.
bool declares_pooling(const File& file);
std::string modules_json(const File& file);
std::string pooling_json(const File& file);

// Undoes what llama.cpp's converter does to names, values and the order of rows and columns.
std::unique_ptr<Checkpoint> checkpoint(std::shared_ptr<const File> file);

// Of a file that has no metadata to go by: its tensors under their own names.
std::unique_ptr<Checkpoint> verbatim_checkpoint(std::shared_ptr<const File> file);

}  // namespace sluice::gguf
