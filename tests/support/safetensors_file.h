#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/format.h"
#include "checkpoint/safetensors.h"

// Writes safetensors files for tests.
namespace sluice::test {

struct RawTensor {
  std::string dtype;
  TensorShape shape;
  std::string bytes;
};

using RawTensors = std::map<std::string, RawTensor>;

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline RawTensor f32_tensor(const TensorShape& shape, const std::vector<float>& values) {
  return {"F32", shape, bytes_of(values)};
}

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

// Nothing in the file is aligned.
inline std::string safetensors_file(const RawTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += sluice::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, tensor.dtype,
                             to_text(tensor.shape), data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return safetensors_file(header + (header.size() % 2 == 0 ? "}" : "} "), data);
}

}  // namespace sluice::test
