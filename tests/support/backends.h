#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <string_view>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"

// Runs a test on every back end:
//
//   using Linear = test::OnBackend<>;
//   TEST_P(Linear, MatchesTheOracle) { ... backend() ... precision() ... }
//   INSTANTIATE_TEST_SUITE_P(, Linear, test::all_backends(), test::backend_name);
namespace sluice::test {

struct BackendKind {
  std::string_view name;
  Device device = Device::cpu;
  std::unique_ptr<Backend> (*make)() = nullptr;
};

inline void PrintTo(const BackendKind& kind, std::ostream* out) { *out << kind.name; }

inline constexpr BackendKind kReference{"reference", Device::cpu, [] { return reference::make_backend(); }};
inline constexpr BackendKind kCpu{"cpu", Device::cpu, [] { return cpu::make_backend(); }};
inline constexpr BackendKind kCuda{"cuda", Device::cuda, [] { return cuda::make_backend(); }};

inline auto all_backends() { return ::testing::Values(kReference, kCpu, kCuda); }

inline std::string backend_name(const ::testing::TestParamInfo<BackendKind>& info) {
  return std::string(info.param.name);
}

// `Param` is a BackendKind, or a tuple that holds one. Skips the CUDA back end on a machine without a GPU.
template <typename Param = BackendKind>
class OnBackend : public ::testing::TestWithParam<Param> {
 protected:
  void SetUp() override {
    if (kind().device == Device::cuda && !cuda::gpu_present()) GTEST_SKIP() << "this machine has no NVIDIA GPU";
    backend_ = kind().make();
  }

  const BackendKind& kind() const {
    if constexpr (std::is_same_v<Param, BackendKind>) {
      return this->GetParam();
    } else {
      return std::get<BackendKind>(this->GetParam());
    }
  }

  const Backend& backend() const { return *backend_; }
  Precision precision(const PrecisionOverrides& overrides = {}) const {
    return resolve_precision(kind().device, overrides);
  }

 private:
  std::unique_ptr<Backend> backend_;
};

}  // namespace sluice::test
