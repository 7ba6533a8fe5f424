#include "tensor/precision.h"

#include <algorithm>
#include <cctype>
#include <sstream>
#include <vector>

#include "base/env.h"
#include "base/error.h"

namespace sluice {
namespace {

// The dtypes that a device has kernels for. The first is the default.
std::vector<DType> choices(Device device, Role role) {
  using enum DType;
  if (device == Device::cpu) {
    switch (role) {
      case Role::kv_cache: return {f16, f32};  // f16 halves what attention reads, with three more bits than bf16 has
      case Role::quantised_product: return {int8, f32};
      case Role::batched_product: return {bf16, f32};
      default: return {f32};
    }
  }
  switch (role) {
    case Role::gdn_output:
    case Role::logits: return {bf16, f32};
    case Role::fp8_prefill: return {fp8, bf16};
    case Role::nvfp4_prefill:
    case Role::kv_cache: return {bf16, fp8};
    case Role::router_logits:  // bf16 scores tie often enough to change which experts run
    case Role::signal:         // bf16 makes BigVGAN audibly worse
    case Role::ssm_state: return {f32};
    default: return {bf16};
  }
}

template <typename Enum, size_t N>
Enum parse(const std::array<std::string_view, N>& names, const std::string& text, std::string_view what) {
  const auto found = std::ranges::find(names, text);
  if (found == names.end()) {
    fail("--precision: '{}' is not a {}; use one of {}", text, what, join({names.begin(), names.end()}, ", "));
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

PrecisionOverrides user_precision(std::string_view flag) {
  PrecisionOverrides overrides;
  const std::string narrow_gdn_output = env("VT_GDN_OUT_BF16").value_or("1");
  if (narrow_gdn_output == "0") {
    overrides[Role::gdn_output] = DType::f32;
  } else if (narrow_gdn_output != "1") {
    fail("VT_GDN_OUT_BF16 must be 0 or 1, not '{}'", narrow_gdn_output);
  }

  std::string text;
  for (const unsigned char c : flag) {
    if (!std::isspace(c)) text += static_cast<char>(std::tolower(c));
  }
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) fail("--precision: write '{}' as ROLE=DTYPE, such as gdn_output=f32", item);
    const auto role = parse<Role>(kRoleNames, item.substr(0, equals), "role");
    overrides[role] = parse<DType>(kDTypeNames, item.substr(equals + 1), "dtype");
  }
  return overrides;
}

Precision resolve_precision(Device device, const PrecisionOverrides& overrides) {
  Precision precision;
  for (size_t i = 0; i < kRoleNames.size(); ++i) precision.dtypes[i] = choices(device, static_cast<Role>(i)).front();
  for (const auto& [role, dtype] : overrides) {
    const std::vector<DType> allowed = choices(device, role);
    if (std::ranges::find(allowed, dtype) == allowed.end()) {
      std::vector<std::string> names;
      names.reserve(allowed.size());
      for (const DType choice : allowed) names.emplace_back(name_of(choice));
      fail("{} cannot be {} on the {}; it can be {}", name_of(role), name_of(dtype),
           device == Device::cpu ? "CPU" : "GPU", join(names, " or "));
    }
    precision.dtypes[static_cast<size_t>(role)] = dtype;
  }
  return precision;
}

}  // namespace sluice
