#pragma once

#include <cstring>
#include <utility>

#include "backends/cpu/panels.h"

namespace sluice::cpu {

// Interleaving the first half of a tile's rows with the second, once for each bit of an index, transposes it.
template <typename T, int... kLanes>
inline void transpose_tile(const T* from, T* to, std::integer_sequence<int, kLanes...> /*lanes*/) {
  using Row [[gnu::vector_size(16)]] = T;
  constexpr int kSide = sizeof...(kLanes);
  Row rows[kSide];
  (memcpy(&rows[kLanes], from + int64_t{kLanes} * kPanelRows, sizeof(Row)), ...);
#pragma GCC unroll 4
  for (int bit = 1; bit < kSide; bit *= 2) {
    const Row old[kSide]{rows[kLanes]...};
#pragma GCC unroll 4
    for (int i = 0; i < kSide; i += 2) {
      const Row a = old[i / 2], b = old[(i + kSide) / 2];
      rows[i] = __builtin_shufflevector(a, b, (kLanes / 2 + kLanes % 2 * kSide)...);
      rows[i + 1] = __builtin_shufflevector(a, b, ((kLanes + kSide) / 2 + kLanes % 2 * kSide)...);
    }
  }
  (memcpy(to + int64_t{kLanes} * kPanelRows, &rows[kLanes], sizeof(Row)), ...);
}

// Of kPanelRows x kPanelRows elements.
template <typename T>
void transpose_square(const T* from, T* to) {
  constexpr int kSide = 16 / sizeof(T);
  for (int64_t row = 0; row < kPanelRows; row += kSide) {
    for (int64_t col = 0; col < kPanelRows; col += kSide) {
      transpose_tile(from + row * kPanelRows + col, to + col * kPanelRows + row,
                     std::make_integer_sequence<int, kSide>());
    }
  }
}

}  // namespace sluice::cpu
