#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "support/failure.h"
#include "tensor/matrix.h"
#include "tensor/precision.h"

namespace sluice::test {
namespace {

// The formula that IEEE 754 and the OCP 8-bit and microscaling specifications share.
float by_formula(int code, int exponent_bits, int mantissa_bits, int bias) {
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
  const double magnitude = exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return static_cast<float>(code >> (exponent_bits + mantissa_bits) == 0 ? magnitude : -magnitude);
}

TEST(DType, DecodesEveryE2m1Code) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint8_t code = 0; code < 8; ++code) {
    EXPECT_EQ(bits_of(from_e2m1(code)), bits_of(kMagnitudes[code]));
    EXPECT_EQ(bits_of(from_e2m1(code | 8)), bits_of(-kMagnitudes[code]));
  }
}

TEST(DType, DecodesEveryE4m3Code) {
  for (int code = 0; code < 256; ++code) {
    if (code % 128 == 127) {
      EXPECT_TRUE(std::isnan(from_e4m3(code)));
    } else {
      EXPECT_EQ(bits_of(from_e4m3(code)), bits_of(by_formula(code, 4, 3, 7))) << code;
    }
  }
  EXPECT_EQ(from_e4m3(0x7E), 448);
}

TEST(DType, DecodesEveryF16Code) {
  for (int code = 0; code < 65536; ++code) {
    const float finite = by_formula(code, 5, 10, 15);
    if (std::abs(finite) > 65536) {
      ASSERT_TRUE(std::isnan(from_f16(code))) << code;
    } else {
      ASSERT_EQ(bits_of(from_f16(code)), bits_of(std::abs(finite) == 65536 ? finite * INFINITY : finite)) << code;
    }
  }
}

TEST(DType, RoundsToTheNearestBf16AndTiesToEven) {
  for (uint32_t code = 0; code < 0x7F80; ++code) {
    ASSERT_EQ(from_bf16(code), by_formula(static_cast<int>(code), 8, 7, 127));
    const uint32_t halfway = code << 16 | 0x8000;
    ASSERT_EQ(to_bf16(float_from_bits(halfway - 1)), code);
    ASSERT_EQ(to_bf16(float_from_bits(halfway)), code + code % 2);
    ASSERT_EQ(to_bf16(-float_from_bits(halfway + 1)), 0x8000 + code + 1);
  }
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(float_from_bits(0x7F800001)))));
}

TEST(SyntheticMatrix, HasZeroMeanAndTheRequestedMagnitudeInEveryFormat) {
  constexpr int kSide = 2048;
  constexpr int kSamples = 50'000;
  for (size_t format = 0; format < kWeightFormatNames.size(); ++format) {
    const Matrix matrix = synthetic_matrix("m", static_cast<WeightFormat>(format), kSide, kSide, 3);
    double sum = 0;
    double squares = 0;
    for (int i = 0; i < kSamples; ++i) {
      const double weight = matrix.weight(i * 83 / kSide, i * 83 % kSide);
      sum += weight;
      squares += weight * weight;
    }
    EXPECT_NEAR(sum / kSamples, 0, 0.06) << kWeightFormatNames[format];
    EXPECT_NEAR(std::sqrt(squares / kSamples), 3, 0.12) << kWeightFormatNames[format];
  }
}

class Policy : public ::testing::Test {
 protected:
  static constexpr const char* kVariable = "VT_GDN_OUT_BF16";
  void SetUp() override { unsetenv(kVariable); }
};

TEST_F(Policy, TheGpuIsBf16ExceptForTheStateTheRouterAndFp8Prompts) {
  const Precision precision = resolve_precision(Device::cuda, user_precision(""));
  for (size_t i = 0; i < kRoleNames.size(); ++i) {
    const auto role = static_cast<Role>(i);
    const bool wide = role == Role::ssm_state || role == Role::router_logits || role == Role::signal;
    EXPECT_EQ(precision[role], wide                        ? DType::f32
                               : role == Role::fp8_prefill ? DType::fp8
                                                           : DType::bf16)
        << name_of(role);
  }
}

TEST_F(Policy, ReadsTheFlagAsPeopleTypeIt) {
  EXPECT_EQ(user_precision(" GDN_Output = F32, kv_cache=fp8,"),
            (PrecisionOverrides{{Role::gdn_output, DType::f32}, {Role::kv_cache, DType::fp8}}));
}

TEST_F(Policy, TheFlagWinsOverTheVariable) {
  setenv(kVariable, "0", 1);
  EXPECT_EQ(user_precision("").at(Role::gdn_output), DType::f32);
  EXPECT_EQ(user_precision("gdn_output=bf16").at(Role::gdn_output), DType::bf16);
}

TEST_F(Policy, RefusesWhatItCannotDo) {
  EXPECT_THAT([] { user_precision("f32"); }, fails_with("ROLE=DTYPE"));
  EXPECT_THAT([] { user_precision("gdn=f32"); }, fails_with("'gdn' is not a role", "gdn_output"));
  EXPECT_THAT([] { user_precision("logits=half"); }, fails_with("'half' is not a dtype", "bf16"));
  EXPECT_THAT([] { resolve_precision(Device::cuda, user_precision("residual=fp8")); },
              fails_with("residual cannot be fp8 on the GPU"));
  setenv(kVariable, "no", 1);
  EXPECT_THAT([] { user_precision(""); }, fails_with(kVariable, "0 or 1"));
}

}  // namespace
}  // namespace sluice::test
