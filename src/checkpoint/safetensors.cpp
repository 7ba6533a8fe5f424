#include "checkpoint/safetensors.h"

#include <future>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "tensor/dtype.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr std::string_view kRemedy = "delete it and download it again";

std::set<fs::path> indexed_shards(const fs::path& index_file) {
  const Json index = read_json(index_file);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) fail("{} has no weight_map; {}", index_file.string(), kRemedy);
  std::set<std::string> names;
  for (const Json& name : *map) {
    if (!name.is_string()) fail("{} maps a tensor to {}; {}", index_file.string(), name.type_name(), kRemedy);
    names.insert(name.get_ref<const std::string&>());
  }
  std::set<fs::path> shards;
  for (const fs::path name : names) {
    const fs::path shard = index_file.parent_path() / name;
    if (name.has_parent_path() || !fs::exists(shard)) {
      fail("{} names {}, which is not in its folder; download the model again", index_file.string(), name.string());
    }
    shards.insert(shard);
  }
  return shards;
}

std::set<fs::path> find_shards(const fs::path& folder) {
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) return indexed_shards(index);
  std::set<fs::path> shards;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() == ".safetensors" && !file.filename().string().starts_with('.')) shards.insert(file);
  }
  if (shards.empty()) {
    fail("{} has no .safetensors files; download the weights in that format, or pass --load-format dummy",
         folder.string());
  }
  return shards;
}

std::optional<TensorShape> sizes_at(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  TensorShape sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// The first number in a dtype's name is its width: 16 for BF16, 8 for F8_E4M3. BOOL has none.
int64_t bits_per_element(const std::string& dtype) {
  const size_t digit = dtype.find_first_of("123456789");
  return digit == std::string::npos ? 8 : std::strtol(dtype.c_str() + digit, nullptr, 10);
}

struct Entry {
  StoredTensor tensor;
  int64_t begin = 0;
  int64_t end = 0;
};

// Nothing if the entry is malformed, or if its shape and its offsets disagree.
std::optional<Entry> parse_entry(const Json& entry) {
  const auto dtype = entry.find("dtype");
  auto shape = sizes_at(entry, "shape");
  const auto offsets = sizes_at(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !offsets || offsets->size() != 2) return std::nullopt;
  StoredTensor tensor{.dtype = dtype->get<std::string>(), .shape = std::move(*shape), .elements = 1};
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(tensor.elements, size, &tensor.elements)) return std::nullopt;
  }
  int64_t bits = 0;
  if (__builtin_mul_overflow(tensor.elements, bits_per_element(tensor.dtype), &bits)) return std::nullopt;
  if (bits / 8 != offsets->back() - offsets->front()) return std::nullopt;
  return Entry{std::move(tensor), offsets->front(), offsets->back()};
}

// A file is the length of its header in 8 bytes, the header in JSON, then the data.
StoredTensors map_shard(const fs::path& path) {
  const std::string name = path.string();
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view bytes(reinterpret_cast<const char*>(file->bytes().data()), file->bytes().size());
  const auto require_bytes = [&](uint64_t needed) {
    if (needed <= bytes.size()) return;
    fail("{} is truncated: it has {} bytes and needs at least {}; {}", name, bytes.size(), needed, kRemedy);
  };
  if (bytes.starts_with("version https://git-lfs")) fail("{} is a Git LFS pointer; run `git lfs pull` there", name);
  require_bytes(sizeof(uint64_t));
  const auto header_bytes = load_unaligned<uint64_t>(bytes.data());
  if (header_bytes == 0 || header_bytes > kMaxHeaderBytes) fail("{} is not a safetensors file; {}", name, kRemedy);
  const uint64_t data_start = sizeof(uint64_t) + header_bytes;
  require_bytes(data_start);
  const Json header = parse_json(bytes.substr(sizeof(uint64_t), header_bytes), "the header of " + name);
  if (!header.is_object()) fail("{} is not a safetensors file; {}", name, kRemedy);

  StoredTensors tensors(header.size());
  std::vector<std::pair<int64_t, int64_t>> extents;
  for (const auto& [key, value] : header.get_ref<const Json::object_t&>()) {
    if (key == "__metadata__") continue;
    std::optional<Entry> entry = parse_entry(value);
    if (!entry) fail("{} is damaged: the shape, dtype and offsets of {} do not agree; {}", name, key, kRemedy);
    require_bytes(data_start + entry->end);
    entry->tensor.data = {file, file->bytes().data() + data_start + entry->begin};
    extents.emplace_back(entry->begin, entry->end);
    tensors.emplace(key, std::move(entry->tensor));
  }
  std::ranges::sort(extents);
  const auto overlap = [](const auto& earlier, const auto& later) { return earlier.second > later.first; };
  if (std::ranges::adjacent_find(extents, overlap) != extents.end()) {
    fail("{} is damaged: its tensors overlap; {}", name, kRemedy);
  }
  return tensors;
}

}  // namespace

std::string to_text(const TensorShape& shape) {
  std::vector<std::string> sizes;
  sizes.reserve(shape.size());
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return "[" + join(sizes, ", ") + "]";
}

StoredTensors map_safetensors(const fs::path& folder) {
  std::vector<std::future<StoredTensors>> shards;
  for (const fs::path& path : find_shards(folder)) shards.push_back(std::async(map_shard, path));
  StoredTensors tensors;
  for (auto& pending : shards) {
    StoredTensors shard = pending.get();
    tensors.merge(shard);  // leaves behind what `tensors` has already
    if (!shard.empty()) {
      fail("{} holds {} in two files; remove the .safetensors files that belong to another release", folder.string(),
           shard.begin()->first);
    }
  }
  return tensors;
}

}  // namespace sluice
