#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "tensor/matrix.h"

// The layout of every matrix that the CPU multiplies by, be it weights or a page of keys or values.
//
// A panel is kPanelRows rows, interleaved so that a vector load takes one unit of each row. A unit holds one or more
// neighbouring columns. Along a panel of floats lie blocks of kBlockCols columns. coded_panels.h has the other formats.
namespace sluice::cpu {

constexpr int kPanelRows = 16;
constexpr int kBlockCols = 16;

// Up to this many neighbouring panels are read side by side: one core needs four streams to draw its full bandwidth.
constexpr int kGroupPanels = 4;
constexpr int kGroupRows = kGroupPanels * kPanelRows;

// bf16 fills 32-bit units, from which a shift takes each column. That is also the order of AMX's tiles.
constexpr int unit_bytes(WeightFormat format) {
  return format == WeightFormat::f16 ? 2 : code_bits(format) == 8 ? 1 : 4;
}

constexpr int block_code_bytes(WeightFormat format) { return kPanelRows * kBlockCols * code_bits(format) / 8; }

// Block-scaled FP8 has a float after each block.
constexpr int block_bytes(WeightFormat format) {
  return block_code_bytes(format) + (format == WeightFormat::fp8_block ? 4 : 0);
}

constexpr int64_t panel_bytes(WeightFormat format, int cols) {
  return int64_t{cols / kBlockCols} * block_bytes(format);
}

// Kernels read E4M3 as the f16 with the same exponent and mantissa fields, which is this many times smaller.
constexpr float kE4m3Shortfall = 256;

template <typename Entry>
using FormatTable = std::array<Entry, kWeightFormatNames.size()>;

// The results of make.operator()<format>().
template <typename Make>
constexpr auto for_each_format(const Make& make) {
  return [&]<size_t... kFormats>(std::index_sequence<kFormats...>) {
    return std::array{make.template operator()<static_cast<WeightFormat>(kFormats)>()...};
  }
  (std::make_index_sequence<kWeightFormatNames.size()>());
}

// Calls body.operator()<format>() for a format of floats.
template <typename Body>
void with_float_format(WeightFormat format, const Body& body) {
  using enum WeightFormat;
  switch (format) {
    case f32: return body.template operator()<f32>();
    case f16: return body.template operator()<f16>();
    case bf16: return body.template operator()<bf16>();
    case fp8: return body.template operator()<fp8>();
    default: return body.template operator()<fp8_block>();
  }
}

struct CodedLayout;

struct Group {
  WeightFormat format = WeightFormat::f32;
  const std::byte* data = nullptr;
  int64_t panel_stride = 0;
  int panels = kGroupPanels;
  const float* row_scales = nullptr;   // or none
  const CodedLayout* coded = nullptr;  // unless the format is one of floats
  // Integer levels may lie in fewer streams than a group has panels, which then follow each other at this distance.
  int streams = kGroupPanels;
  int64_t panel_bytes = 0;

  const std::byte* panel(int64_t index) const {
    return index < streams ? data + index * panel_stride : data + (index - streams) * panel_stride + panel_bytes;
  }
};

}  // namespace sluice::cpu
