#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"
#include "runtime/backend.h"

// What ranks tell each other, as bytes. Both ends are one build of Sluice.
namespace sluice::ranks {

// Calls `visit` with the fields of a struct that cannot be copied as bytes. A binding must name every field, so one
// that is added cannot be forgotten here.
template <typename Struct, typename Visit>
void with_fields(Struct& whole, const Visit& visit) {
  using Type = std::remove_const_t<Struct>;
  if constexpr (std::is_same_v<Type, Step>) {
    auto& [state_copies, page_copies, admissions, pages, sequences, tokens, readouts, window_page_copies, window_pages,
           features, shifts, types, pools, coordinates, conditions] = whole;
    visit(state_copies, page_copies, admissions, pages, sequences, tokens, readouts, window_page_copies, window_pages,
          features, shifts, types, pools, coordinates, conditions);
  } else if constexpr (std::is_same_v<Type, Step::Admission>) {
    auto& [slot, sampling, biases, prompt, output, position, stops] = whole;
    visit(slot, sampling, biases, prompt, output, position, stops);
  } else if constexpr (std::is_same_v<Type, Step::Sequence>) {
    auto& [slot, position, rows, drafts, drafted, guess] = whole;
    visit(slot, position, rows, drafts, drafted, guess);
  } else if constexpr (std::is_same_v<Type, Step::Guess>) {
    auto& [position, tokens] = whole;
    visit(position, tokens);
  } else if constexpr (std::is_same_v<Type, ScoredToken>) {
    auto& [token, logprob, rank, top] = whole;
    visit(token, logprob, rank, top);
  } else {
    static_assert(std::is_same_v<Type, Hardware>);
    auto& [name, device, total, free, bandwidth, flops, host, host_bandwidth] = whole;
    visit(name, device, total, free, bandwidth, flops, host, host_bandwidth);
  }
}

template <typename T>
concept Resizable = requires(T& items) {
  items.resize(0);
};

class Writer {
 public:
  explicit Writer(int feature_width = 0) : feature_width_(feature_width) {}

  template <typename... Values>
  Writer& write(const Values&... values) {
    (put(values), ...);
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename T>
  void put(const T* items, size_t count) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(items), count * sizeof(T));
    } else {
      for (size_t i = 0; i < count; ++i) put(items[i]);
    }
  }

  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      put(&value, 1);
    } else if constexpr (Resizable<T>) {
      put(value.size());
      put(value.data(), value.size());
    } else {
      with_fields(value, [this](const auto&... fields) { this->write(fields...); });
    }
  }

  void put(const Step::Features& features) {
    const auto& [first_row, rows, values] = features;
    const size_t count = static_cast<size_t>(rows) * feature_width_;
    write(first_row, rows, count);
    put(values.get(), count);
  }

  int feature_width_;
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string bytes) : bytes_(std::move(bytes)) {}

  template <typename T>
  T read() {
    T value{};
    take(value);
    return value;
  }

 private:
  template <typename T>
  void take(T* items, size_t count) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      if (count * sizeof(T) > bytes_.size() - taken_) fail("the ranks run different builds of Sluice");
      taken_ += bytes_.copy(reinterpret_cast<char*>(items), count * sizeof(T), taken_);
    } else {
      for (size_t i = 0; i < count; ++i) take(items[i]);
    }
  }

  template <typename T>
  void take(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      take(&value, 1);
    } else if constexpr (Resizable<T>) {
      value.resize(read<size_t>());
      take(value.data(), value.size());
    } else {
      with_fields(value, [this](auto&... fields) { (this->take(fields), ...); });
    }
  }

  void take(Step::Features& features) {
    take(features.first_row);
    take(features.rows);
    const auto values = std::make_shared<const std::vector<float>>(read<std::vector<float>>());
    features.values = {values, values->data()};
  }

  std::string bytes_;
  size_t taken_ = 0;
};

}  // namespace sluice::ranks
