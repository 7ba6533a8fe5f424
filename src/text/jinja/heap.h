#pragma once

#include <cstdint>
#include <deque>
#include <memory_resource>
#include <string>
#include <string_view>
#include <unordered_map>

#include "text/jinja/value.h"

namespace sluice::jinja {

// The memory and the budgets of one render. Nothing is freed before the render ends, so values need no ownership and
// cycles do no harm.
class Heap {
 public:
  // One level of recursion, in the template or in a value.
  class Level {
   public:
    explicit Level(Heap& heap) : heap_(heap) {
      heap.spend(1);
      if (++heap.depth_ > kMaxDepth) too_deep();
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --heap_.depth_; }

   private:
    Heap& heap_;
  };

  // Widens the budgets for a part of the input, so that a long conversation is not taken for a runaway template.
  void allow_for(size_t input_bytes);

  void spend(size_t steps) {
    if ((steps_ += steps) > max_steps_) too_long();
  }
  void spend_on(std::string_view scanned) { spend(1 + scanned.size() / 8); }

  // Counts memory against the budget.
  void claim(size_t bytes);
  void append(std::string& buffer, std::string_view more);

  Value text(std::string_view content);
  Value sequence(Items items, Kind kind = Kind::list);
  Value pair(const Value& first, const Value& second);
  Value dict(Kind kind = Kind::dict);

  // Extends a long result of an earlier concatenation in place, so that `all = all + more` is linear overall.
  std::string_view concatenate(std::string_view left, std::string_view right);
  Items concatenate(Items left, Items right);

  template <typename T>
  T* keep(const T& object) {
    return new (allocate(sizeof(T))) T(object);
  }

 private:
  static constexpr int kMaxDepth = 1500;

  [[noreturn]] static void too_deep();
  [[noreturn]] void too_long() const;
  void* allocate(size_t bytes);
  const void* concatenate(std::span<const std::byte> left, std::span<const std::byte> right);

  int depth_ = 0;
  size_t steps_ = 0, max_steps_ = 50'000'000;
  size_t bytes_ = 0, max_bytes_ = size_t{256} << 20;
  std::pmr::monotonic_buffer_resource arena_;
  std::deque<Dict> dicts_;
  std::unordered_map<const std::byte*, std::span<std::byte>> room_after_;
};

}  // namespace sluice::jinja
