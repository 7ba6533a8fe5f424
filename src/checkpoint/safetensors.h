#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace sluice {

using TensorShape = std::vector<int64_t>;

// "[2, 3]"
std::string to_text(const TensorShape& shape);

struct StoredTensor {
  std::string dtype;  // as the format names it, such as "BF16"
  TensorShape shape;
  int64_t elements = 0;
  std::shared_ptr<const std::byte> data;  // at any alignment; keeps its file mapped
};

using StoredTensors = std::unordered_map<std::string, StoredTensor>;

// Maps the shards that an index names, or without one every .safetensors file in `folder`, which may be one itself.
// Each tensor is checked to lie within its file.
StoredTensors map_safetensors(const std::filesystem::path& folder);

}  // namespace sluice
