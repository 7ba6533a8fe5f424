#include "checkpoint/safetensors.h"

#include <functional>
#include <future>
#include <set>
#include <variant>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "tensor/dtype.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr std::string_view kRemedy = "delete it and download it again";

// A value in a JSON text that is no container, with the two outermost keys above it.
struct Leaf {
  std::string outer, inner;
  std::variant<std::monostate, int64_t, std::string_view> value;  // a size, a string, or neither
};

// Reports leaves without building a tree, which is what takes the time when a checkpoint has 100,000 tensors.
struct LeafScanner {
  std::string_view file;
  std::function<void(const Leaf&)> visit;
  Leaf leaf = {};
  int depth = 0;

  bool null() { return report({}); }
  bool boolean(bool) { return report({}); }
  bool binary(Json::binary_t&) { return report({}); }
  bool number_integer(int64_t) { return report({}); }
  bool number_float(double, const std::string&) { return report({}); }
  bool number_unsigned(uint64_t value) { return value > INT64_MAX ? report({}) : report(static_cast<int64_t>(value)); }
  bool string(const std::string& value) { return report(value); }
  bool start_object(size_t) { return ++depth > 0; }
  bool end_object() { return --depth >= 0; }
  bool start_array(size_t) { return true; }
  bool end_array() { return true; }

  bool key(const std::string& name) {
    if (depth == 1) leaf = {.outer = name};
    if (depth == 2) leaf.inner = name;
    return true;
  }

  bool parse_error(size_t offset, const std::string&, const Json::exception&) const {
    fail("{} is damaged: its JSON breaks off at byte {}; {}", file, offset, kRemedy);
  }

  bool report(decltype(Leaf::value) value) {
    leaf.value = value;
    visit(leaf);
    return true;
  }
};

void scan_leaves(std::string_view json, LeafScanner scanner) { Json::sax_parse(json, &scanner); }

std::set<fs::path> indexed_shards(const fs::path& index) {
  std::set<std::string, std::less<>> names;
  const auto note = [&](const Leaf& leaf) {
    const auto* name = std::get_if<std::string_view>(&leaf.value);
    if (leaf.outer == "weight_map" && name != nullptr && !names.contains(*name)) names.emplace(*name);
  };
  scan_leaves(read_text(index), {index.native(), note});
  if (names.empty()) fail("{} has no weight_map; {}", index.string(), kRemedy);
  std::set<fs::path> shards;
  for (const std::string& name : names) {
    const fs::path shard = index.parent_path() / name;
    if (name.find('/') != std::string::npos || !fs::exists(shard)) {
      fail("{} names {}, which is not in its folder; download the model again", index.string(), name);
    }
    shards.insert(shard);
  }
  return shards;
}

std::set<fs::path> find_shards(const fs::path& folder) {
  if (is_regular_file(folder)) return {folder};
  for (const char* name : {"model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"}) {
    if (fs::exists(folder / name)) return indexed_shards(folder / name);
  }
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

// The first number in a dtype's name is its width: 16 for BF16, 8 for F8_E4M3. BOOL has none.
int64_t bits_per_element(const std::string& dtype) {
  const size_t digit = dtype.find_first_of("123456789");
  return digit == std::string::npos ? 8 : std::strtol(dtype.c_str() + digit, nullptr, 10);
}

// What a header says about one tensor.
struct Entry {
  std::string name;
  StoredTensor tensor = {.elements = 1};
  std::vector<int64_t> offsets = {};
  bool malformed = false;

  void add(const Leaf& leaf) {
    const auto* text = std::get_if<std::string_view>(&leaf.value);
    const auto* size = std::get_if<int64_t>(&leaf.value);
    if (leaf.inner == "dtype" && text != nullptr) {
      tensor.dtype = *text;
    } else if (leaf.inner == "shape" && size != nullptr) {
      tensor.shape.push_back(*size);
      malformed |= __builtin_mul_overflow(tensor.elements, *size, &tensor.elements);
    } else if (leaf.inner == "data_offsets" && size != nullptr) {
      offsets.push_back(*size);
    } else {
      malformed = true;
    }
  }

  bool consistent() const {
    int64_t bits = 0;
    return !malformed && !tensor.dtype.empty() && offsets.size() == 2 &&
           !__builtin_mul_overflow(tensor.elements, bits_per_element(tensor.dtype), &bits) &&
           bits / 8 == offsets[1] - offsets[0];
  }
};

std::vector<Entry> parse_header(std::string_view header, std::string_view file) {
  std::vector<Entry> entries;
  const auto note = [&](const Leaf& leaf) {
    if (leaf.outer == "__metadata__") return;
    if (entries.empty() || entries.back().name != leaf.outer) entries.push_back({leaf.outer});
    entries.back().add(leaf);
  };
  scan_leaves(header, {file, note});

  std::vector<std::pair<int64_t, int64_t>> extents;
  for (const Entry& entry : entries) {
    if (!entry.consistent()) {
      fail("{} is damaged: the shape, dtype and offsets of {} do not agree; {}", file, entry.name, kRemedy);
    }
    extents.emplace_back(entry.offsets[0], entry.offsets[1]);
  }
  std::ranges::sort(extents);
  const auto overlap = [](const auto& earlier, const auto& later) { return earlier.second > later.first; };
  if (std::ranges::adjacent_find(extents, overlap) != extents.end()) {
    fail("{} is damaged: its tensors overlap; {}", file, kRemedy);
  }
  return entries;
}

// A file is the length of its header in 8 bytes, the header in JSON, then the data.
std::vector<Entry> map_shard(const fs::path& path) {
  const std::string& name = path.native();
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

  std::vector<Entry> entries = parse_header(bytes.substr(sizeof(uint64_t), header_bytes), name);
  for (Entry& entry : entries) {
    require_bytes(data_start + entry.offsets[1]);
    entry.tensor.data = {file, file->bytes().data() + data_start + entry.offsets[0]};
  }
  return entries;
}

}  // namespace

std::string to_text(const TensorShape& shape) {
  std::vector<std::string> sizes;
  sizes.reserve(shape.size());
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return "[" + join(sizes, ", ") + "]";
}

StoredTensors map_safetensors(const fs::path& folder) {
  std::vector<std::future<std::vector<Entry>>> shards;
  for (const fs::path& path : find_shards(folder)) shards.push_back(std::async(map_shard, path));
  StoredTensors tensors;
  for (auto& shard : shards) {
    for (Entry& entry : shard.get()) {
      const auto [stored, is_new] = tensors.try_emplace(std::move(entry.name), std::move(entry.tensor));
      if (!is_new) {
        fail("{} holds {} twice; remove the .safetensors files that belong to another release", folder.string(),
             stored->first);
      }
    }
  }
  return tensors;
}

}  // namespace sluice
