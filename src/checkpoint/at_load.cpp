#include "checkpoint/at_load.h"

#include <algorithm>
#include <cmath>

#include "tensor/rows.h"

namespace sluice {
namespace {

constexpr float kLargestE4m3 = 448;

// To nearest, ties to even, for a magnitude of at most 448.
std::byte to_e4m3(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  const uint32_t normal = (magnitude - (120U << 23) + 0x7FFFFU + (magnitude >> 20 & 1)) >> 20;
  // Adding 2^14 leaves the multiples of 2^-9, which the subnormals are, in the last bits.
  const uint32_t subnormal = bits_of(float_from_bits(magnitude) + 0x1p14F) & 0xFU;
  return static_cast<std::byte>((bits >> 24 & 0x80U) |
                                (magnitude < (121U << 23) ? subnormal : std::min(normal, 0x7EU)));
}

template <DType kDType>
[[gnu::flatten]] float round_row(const std::byte* __restrict from, int cols, std::byte* __restrict to) {
  uint32_t largest = 0;  // magnitudes are ordered as their bits are
  for (int c = 0; c < cols; ++c) largest = std::max(largest, bits_of(load_float(kDType, from, c)) & 0x7FFFFFFFU);
  const float scale = std::max(float_from_bits(largest) / kLargestE4m3, 0x1p-100F);
  for (int c = 0; c < cols; ++c) to[c] = to_e4m3(load_float(kDType, from, c) / scale);
  return scale;
}

// Rows are rounded as a back end reads them, so the wide weights are never held.
class RoundedRows final : public RowSource {
 public:
  explicit RoundedRows(Matrix wide) : wide_(std::move(wide)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    RowBuffer wide_rows;
    const MatrixView wide = read_rows(wide_, first, count, wide_rows);
    const int64_t code_bytes = int64_t{count} * wide.cols;
    buffer.resize(code_bytes + count * sizeof(float));
    const auto round = wide.format == WeightFormat::bf16  ? round_row<DType::bf16>
                       : wide.format == WeightFormat::f16 ? round_row<DType::f16>
                                                          : round_row<DType::f32>;
    for (int64_t row = 0; row < count; ++row) {
      const float scale = round(wide.codes + row * wide.row_bytes(), wide.cols, &buffer[row * wide.cols]);
      memcpy(&buffer[code_bytes + row * sizeof scale], &scale, sizeof scale);
    }
    return {.format = WeightFormat::fp8,
            .rows = count,
            .cols = wide.cols,
            .codes = buffer.data(),
            .scales = &buffer[code_bytes]};
  }

  void release(int first, int count) const override { release_rows(wide_, first, count); }

 private:
  Matrix wide_;
};

}  // namespace

bool is_of_vision_tower(const std::string& module) { return module.find("visual.") != std::string::npos; }

bool takes_quantization(const std::string& module, const MatrixSpec& spec) {
  constexpr int kLeastRows = 128;
  return spec.use == MatrixUse::projection && spec.rows >= kLeastRows && !module.ends_with("lm_head") &&
         !is_of_vision_tower(module);
}

Matrix rounded_to_fp8(Matrix wide) {
  Matrix narrow{{.format = WeightFormat::fp8, .rows = wide.rows, .cols = wide.cols}, wide.name};
  narrow.file_backed = wide.file_backed;
  narrow.input_rounding = InputRounding::fp8_token;
  const auto source = std::make_shared<const RoundedRows>(std::move(wide));
  narrow.source = source.get();
  narrow.owner = source;
  return narrow;
}

}  // namespace sluice
