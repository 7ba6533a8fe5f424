#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace sluice {

// A whole text file, without its byte-order mark.
std::string read_text(const std::filesystem::path& path);

// A file mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::span<const std::byte> bytes_;
};

}  // namespace sluice
