#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "tensor/matrix.h"

// The GGUF container (ggml's docs/gguf.md), versions 2 and 3.
namespace sluice::gguf {

struct Tensor {
  WeightFormat format = WeightFormat::f32;
  int cols = 1, rows = 1, count = 1;  // GGUF's order: the innermost first
  const std::byte* data = nullptr;

  // NVFP4 keeps four scales before every 64 codes, unlike the WeightFormat of that name.
  StoredBlock block() const { return format == WeightFormat::nvfp4 ? StoredBlock{64, 36} : stored_block(format); }
  int64_t elements() const { return int64_t{rows} * count * cols; }
  int64_t row_bytes() const { return int64_t{cols} / block().cols * block().bytes; }
};

// A mapped file, with the other parts of a split one. Every size is checked against the file's before it is used.
class File {
 public:
  explicit File(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  const std::map<std::string_view, Tensor>& tensors() const { return tensors_; }

  // A key that is absent without a fallback, or that holds another kind of value, raises an Error that names it.
  bool has(std::string_view key) const { return values_.contains(key); }
  bool is_array(std::string_view key) const { return has(key) && values_.at(key).is_array; }
  int integer(std::string_view key, std::optional<int> fallback = {}) const;  // from 0; also a boolean
  double number(std::string_view key) const;
  std::string_view text(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<int> integers(std::string_view key) const;
  std::vector<std::string_view> texts(std::string_view key) const;

  // Fails with "FILE: `subject` `problem`".
  [[noreturn]] void refuse(std::string_view subject, std::string_view problem) const;

 private:
  class Reader;

  struct Value {
    uint32_t type = 0;  // of its elements, if it is an array
    bool is_array = false;
    uint64_t count = 1;
    const std::byte* data = nullptr;
  };

  using Values = std::map<std::string_view, Value>;

  Values read_part(const std::filesystem::path& path);
  double finite_number(std::string_view key, const Value& value, uint64_t index) const;
  const Value& get(std::string_view key, bool is_array, bool is_text) const;
  int whole_number(std::string_view key, const Value& value, uint64_t index) const;

  std::string name_;
  std::vector<std::unique_ptr<MappedFile>> parts_;
  Values values_;
  std::map<std::string_view, Tensor> tensors_;
};

}  // namespace sluice::gguf
