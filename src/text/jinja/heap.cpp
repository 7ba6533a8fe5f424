#include "text/jinja/heap.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace sluice::jinja {

void Heap::too_deep() { fail("the template nests or recurses more than {} deep", kMaxDepth); }

void Heap::too_long() const { fail("the template takes more than {} steps", max_steps_); }

void Heap::allow_for(size_t input_bytes) {
  constexpr size_t kPerByte = 8;
  max_steps_ += kPerByte * input_bytes;
  max_bytes_ += kPerByte * input_bytes;
}

void Heap::claim(size_t bytes) {
  if (bytes > max_bytes_ - bytes_) {
    fail("the template needs more than {} of memory", human_bytes(static_cast<int64_t>(max_bytes_)));
  }
  bytes_ += bytes;
}

void Heap::append(std::string& buffer, std::string_view more) {
  claim(more.size());
  buffer += more;
}

void* Heap::allocate(size_t bytes) {
  claim(bytes + alignof(Value));
  return arena_.allocate(std::max<size_t>(bytes, 1), alignof(Value));
}

const void* Heap::concatenate(std::span<const std::byte> left, std::span<const std::byte> right) {
  constexpr size_t kWorthRoom = 1024;
  const size_t size = left.size() + right.size();
  const std::byte* start = left.data();
  std::span<std::byte> room;
  if (left.size() >= kWorthRoom) {
    if (const auto found = room_after_.extract(start + left.size())) room = found.mapped();
  }
  if (room.empty() || room.size() < right.size()) {
    const size_t capacity = left.size() >= kWorthRoom && !right.empty() ? size + size / 2 : size;
    room = {static_cast<std::byte*>(allocate(capacity)), capacity};
    start = room.data();
    std::copy(left.begin(), left.end(), room.begin());
    room = room.subspan(left.size());
  }
  std::copy(right.begin(), right.end(), room.begin());
  if (room = room.subspan(right.size()); !room.empty()) room_after_[room.data()] = room;
  return start;
}

std::string_view Heap::concatenate(std::string_view left, std::string_view right) {
  if (left.empty() || right.empty()) return left.empty() ? right : left;
  const void* start = concatenate(std::as_bytes(std::span(left)), std::as_bytes(std::span(right)));
  return {static_cast<const char*>(start), left.size() + right.size()};
}

Items Heap::concatenate(Items left, Items right) {
  if (left.empty() || right.empty()) return left.empty() ? right : left;
  const void* start = concatenate(std::as_bytes(left), std::as_bytes(right));
  return {static_cast<const Value*>(start), left.size() + right.size()};
}

Value Heap::text(std::string_view content) {
  auto* copy = static_cast<char*>(allocate(content.size()));
  std::copy(content.begin(), content.end(), copy);
  return jinja::text({copy, content.size()});
}

Value Heap::sequence(Items items, Kind kind) {
  auto* copy = static_cast<Value*>(allocate(items.size_bytes()));
  std::uninitialized_copy(items.begin(), items.end(), copy);
  items = {copy, items.size()};
  if (kind == Kind::generator) return {kind, keep(items)};
  return {kind, items};
}

Value Heap::pair(const Value& first, const Value& second) { return sequence(std::array{first, second}, Kind::tuple); }

Value Heap::dict(Kind kind) {
  claim(sizeof(Dict));
  return {kind, &dicts_.emplace_back()};
}

}  // namespace sluice::jinja
