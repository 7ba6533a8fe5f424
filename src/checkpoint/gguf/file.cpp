#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <utility>

#include "base/error.h"
#include "checkpoint/gguf/releases.h"

namespace sluice::gguf {
namespace {

enum ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

// A string takes at least its length's eight bytes.
constexpr std::array<uint64_t, 13> kValueBytes{1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

// Of an array that is read: eight times the largest vocabulary.
constexpr uint64_t kMaxEntries = 1 << 21;

// ggml_type, by number. Those that Sluice reads are named as their WeightFormat is.
constexpr std::array<std::string_view, 44> kTypeNames{
    "f32",   "f16",    "q4_0",  "q4_1", "",     "",        "q5_0",   "q5_1",    "q8_0",  "Q8_1",   "q2_k",
    "q3_k",  "q4_k",   "q5_k",  "q6_k", "Q8_K", "iq2_xxs", "iq2_xs", "iq3_xxs", "IQ1_S", "iq4_nl", "iq3_s",
    "iq2_s", "iq4_xs", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "bf16",  "",       "",
    "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "mxfp4",  "nvfp4",   "Q1_0",  "Q2_0",   "fp8"};

// A name from the file, short and printable enough for a message.
std::string printable(std::string_view name) {
  constexpr size_t kLongest = 100;
  std::string text(name.substr(0, kLongest));
  std::ranges::replace_if(
      text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

double load_number(uint32_t type, const std::byte* at) {
  switch (type) {
    case i8: return load_unaligned<int8_t>(at);
    case u16: return load_unaligned<uint16_t>(at);
    case i16: return load_unaligned<int16_t>(at);
    case u32: return load_unaligned<uint32_t>(at);
    case i32: return load_unaligned<int32_t>(at);
    case f32: return load_unaligned<float>(at);
    case u64: return static_cast<double>(load_unaligned<uint64_t>(at));
    case i64: return static_cast<double>(load_unaligned<int64_t>(at));
    case f64: return load_unaligned<double>(at);
    default: return load_unaligned<uint8_t>(at);
  }
}

std::string_view load_string(const std::byte* at) {
  return {reinterpret_cast<const char*>(at + sizeof(uint64_t)), load_unaligned<uint64_t>(at)};
}

}  // namespace

// Walks a header. `field` names what is being read, for an error.
class File::Reader {
 public:
  Reader(const std::filesystem::path& path, std::span<const std::byte> bytes) : path_(path.string()), rest_(bytes) {}

  std::string field;

  [[noreturn]] void damaged(std::string_view problem) const {
    fail("{} is damaged: {} {}; delete it and download it again", path_, field, problem);
  }

  size_t bytes_left() const { return rest_.size(); }

  const std::byte* take(uint64_t bytes) {
    if (bytes > rest_.size()) damaged(sluice::format("needs {} bytes, and the file has {} left", bytes, rest_.size()));
    return std::exchange(rest_, rest_.subspan(bytes)).data();
  }

  template <typename T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)));
  }

  uint64_t count(uint64_t least_bytes_each) {
    const auto count = read<uint64_t>();
    if (count > rest_.size() / least_bytes_each)
      damaged(sluice::format("claims {} entries, more than the file can hold", count));
    return count;
  }

  std::string_view text() {
    const auto size = read<uint64_t>();
    return {reinterpret_cast<const char*>(take(size)), size};
  }

  Value value() {
    Value value{.type = read<uint32_t>()};
    value.is_array = value.type == array;
    if (value.is_array) value.type = read<uint32_t>();
    if (value.type >= kValueBytes.size() || value.type == array) damaged(sluice::format("has the type {}", value.type));
    if (value.is_array) value.count = count(kValueBytes[value.type]);
    value.data = rest_.data();
    if (value.type != string) take(value.count * kValueBytes[value.type]);
    for (uint64_t i = 0; value.type == string && i < value.count; ++i) text();
    return value;
  }

  // Without its data.
  Tensor tensor() {
    const auto rank = read<uint32_t>();
    if (rank > 4) damaged(sluice::format("has {} dimensions", rank));
    std::array<uint64_t, 4> sizes{1, 1, 1, 1};
    for (uint32_t i = 0; i < rank; ++i) {
      sizes[i] = read<uint64_t>();
      if (sizes[i] == 0 || sizes[i] > INT32_MAX) damaged(sluice::format("has a dimension of {}", sizes[i]));
    }
    if (sizes[2] * sizes[3] > INT32_MAX / sizes[1]) damaged("has dimensions whose product is too large");

    const auto type = read<uint32_t>();
    const std::string_view name = type < kTypeNames.size() ? kTypeNames[type] : "";
    const auto known = std::ranges::find(kWeightFormatNames, name);
    if (known == kWeightFormatNames.end()) {
      fail("{}: {} has the type {}, which Sluice does not support; use another quantisation, such as Q4_K_M", path_,
           field, name.empty() ? std::to_string(type) : std::string(name));
    }
    const Tensor tensor{static_cast<WeightFormat>(known - kWeightFormatNames.begin()), static_cast<int>(sizes[0]),
                        static_cast<int>(sizes[1]), static_cast<int>(sizes[2] * sizes[3])};
    if (tensor.cols % tensor.block().cols != 0) {
      damaged(sluice::format("has {} columns, which are not whole blocks of {}", tensor.cols, name));
    }
    return tensor;
  }

 private:
  std::string path_;
  std::span<const std::byte> rest_;
};

File::File(const std::filesystem::path& path) {
  const std::vector<std::string> names = part_names(path.string());
  name_ = names.front();
  values_ = read_part(name_);
  if (const int parts = integer("split.count", 1); std::max(parts, 1) != std::ssize(names)) {
    refuse("split.count",
           sluice::format("is {}; the parts' names must end as -00001-of-{:05}.gguf does", parts, parts));
  }
  for (const std::string& name : std::span(names).subspan(1)) read_part(name);
}

File::Values File::read_part(const std::filesystem::path& path) {
  const std::span<const std::byte> bytes = parts_.emplace_back(std::make_unique<MappedFile>(path))->bytes();
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (start.starts_with("version https://git-lfs")) fail("{} is a Git LFS pointer; run `git lfs pull`", path.string());
  if (!start.starts_with("GGUF")) {
    fail("{} is not a GGUF file; name one, or the folder that holds a model's config.json", path.string());
  }
  Reader reader(path, bytes);
  reader.take(4);
  reader.field = "the version";
  if (const auto version = reader.read<uint32_t>(); version != 2 && version != 3) {
    fail("{} has GGUF version {}; Sluice reads little-endian files of versions 2 and 3", path.string(), version);
  }
  reader.field = "tensor_count";
  const uint64_t tensor_count = reader.count(24);
  reader.field = "metadata_kv_count";
  const uint64_t value_count = reader.count(13);

  Values values;
  for (uint64_t i = 0; i < value_count; ++i) {
    reader.field = sluice::format("the name of key {}", i);
    const std::string_view key = reader.text();
    reader.field = "the key " + printable(key);
    if (!values.emplace(key, reader.value()).second) reader.damaged("occurs twice");
  }

  uint32_t alignment = 32;
  if (const auto given = values.find("general.alignment"); given != values.end()) {
    reader.field = "general.alignment";
    const Value& value = given->second;
    alignment = value.type == u32 && !value.is_array ? load_unaligned<uint32_t>(value.data) : 0;
    if (!std::has_single_bit(alignment)) reader.damaged("is not a power of two");
  }

  std::vector<std::pair<std::string_view, uint64_t>> offsets;
  for (uint64_t i = 0; i < tensor_count; ++i) {
    reader.field = sluice::format("the name of tensor {}", i);
    const std::string_view name = reader.text();
    reader.field = "the tensor " + printable(name);
    if (!tensors_.emplace(name, reader.tensor()).second) reader.damaged("occurs twice");
    offsets.emplace_back(name, reader.read<uint64_t>());
  }
  const size_t header_bytes = round_up(bytes.size() - reader.bytes_left(), alignment);
  const std::span<const std::byte> data = bytes.subspan(std::min(header_bytes, bytes.size()));
  for (const auto& [name, offset] : offsets) {
    Tensor& tensor = tensors_.at(name);
    const uint64_t rows = static_cast<uint64_t>(tensor.rows) * tensor.count;
    if (offset > data.size() || rows > (data.size() - offset) / tensor.row_bytes()) {
      reader.field = "the tensor " + printable(name);
      reader.damaged("runs past the end of the file");
    }
    tensor.data = data.data() + offset;
  }
  return values;
}

void File::refuse(std::string_view subject, std::string_view problem) const {
  fail("{}: {} {}", name_, printable(subject), problem);
}

const File::Value& File::get(std::string_view key, bool is_array, bool is_text) const {
  const auto found = values_.find(key);
  if (found == values_.end()) refuse(key, "is missing, but this model needs it");
  if (found->second.is_array != is_array || (found->second.type == string) != is_text) {
    refuse(key, sluice::format("must be {} {}{}", is_array ? "an array of" : "one", is_text ? "string" : "number",
                               is_array ? "s" : ""));
  }
  if (found->second.count > kMaxEntries) refuse(key, sluice::format("has more than {} entries", kMaxEntries));
  return found->second;
}

int File::whole_number(std::string_view key, const Value& value, uint64_t index) const {
  const double number = load_number(value.type, value.data + index * kValueBytes[value.type]);
  if (number < 0 || number > INT32_MAX || number != std::floor(number)) {
    refuse(key, sluice::format("holds {}, but must be a whole number from 0 to {}", number, INT32_MAX));
  }
  return static_cast<int>(number);
}

int File::integer(std::string_view key, std::optional<int> fallback) const {
  return fallback && !has(key) ? *fallback : whole_number(key, get(key, false, false), 0);
}

double File::finite_number(std::string_view key, const Value& value, uint64_t index) const {
  const double number = load_number(value.type, value.data + index * kValueBytes[value.type]);
  if (!std::isfinite(number)) refuse(key, "is not finite");
  return number;
}

double File::number(std::string_view key) const { return finite_number(key, get(key, false, false), 0); }

std::vector<double> File::numbers(std::string_view key) const {
  const Value& value = get(key, true, false);
  std::vector<double> numbers(value.count);
  for (uint64_t i = 0; i < value.count; ++i) numbers[i] = finite_number(key, value, i);
  return numbers;
}

std::string_view File::text(std::string_view key) const { return load_string(get(key, false, true).data); }

std::vector<int> File::integers(std::string_view key) const {
  const Value& value = get(key, true, false);
  std::vector<int> integers(value.count);
  for (uint64_t i = 0; i < value.count; ++i) integers[i] = whole_number(key, value, i);
  return integers;
}

std::vector<std::string_view> File::texts(std::string_view key) const {
  const Value& value = get(key, true, true);
  std::vector<std::string_view> texts(value.count);
  const std::byte* next = value.data;
  for (std::string_view& text : texts) {
    text = load_string(next);
    next += sizeof(uint64_t) + text.size();
  }
  return texts;
}

}  // namespace sluice::gguf
