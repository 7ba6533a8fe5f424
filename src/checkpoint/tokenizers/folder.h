#pragma once

#include <array>
#include <filesystem>
#include <string>

namespace sluice::tokenizers {

// What a release without a tokenizer.json may have instead: Kimi's ranks, GPT-2's pair of files, or BERT's list.
inline constexpr std::array kOtherFiles{"tiktoken.model", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json"};

bool has_other_files(const std::filesystem::path& folder);

// The tokenizer.json that stands for those files, with the settings and special tokens of tokenizer_config.json.
std::string translate_folder(const std::filesystem::path& folder);

}  // namespace sluice::tokenizers
