#pragma once

#include <array>
#include <map>
#include <string_view>

#include "tensor/dtype.h"

// The precision policy: every decision about a dtype is made by resolve_precision, and nowhere else.
namespace sluice {

enum class Device : uint8_t { cpu, cuda };

// What a value is for. Models and blocks give values roles, never dtypes.
enum class Role : uint8_t {
  residual,              // the stream between blocks
  linear_input,          // a normalised residual, or a mixer's result, on its way into a projection
  linear_output,         // a projection's result that no other role describes, such as one expert's
  activation,            // inside an MLP or an expert
  router_logits,         // scores of the experts
  attention_activation,  // queries, keys, values and the output gate
  gdn_input,             // the delta net's q, k and v before the convolution
  gdn_activation,        // the same after it
  gdn_gates,             // the merged b and a projections
  gdn_output,            // the recurrence's output, and the z gate that multiplies it
  kv_cache,
  conv_state,
  ssm_state,
  logits,
  fp8_prefill,        // what FP8 weights are multiplied in when a step has many rows, if their checkpoint rounds inputs
  nvfp4_prefill,      // the same for NVFP4 weights, where fp8 rounds both them and their inputs
  quantised_product,  // the activations, as they meet weights of integer levels: GGUF's, AWQ's, GPTQ's and FP4
  batched_product,    // both operands of a product of several rows, if the processor has instructions for this dtype
  signal,             // what an autoencoder's reference keeps in f32: its convolutions' values, and its residual stream
};

constexpr std::array<std::string_view, 19> kRoleNames{
    "residual",  "linear_input",   "linear_output", "activation",    "router_logits",     "attention_activation",
    "gdn_input", "gdn_activation", "gdn_gates",     "gdn_output",    "kv_cache",          "conv_state",
    "ssm_state", "logits",         "fp8_prefill",   "nvfp4_prefill", "quantised_product", "batched_product",
    "signal"};

constexpr std::string_view name_of(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

struct Precision {
  std::array<DType, kRoleNames.size()> dtypes{};

  DType operator[](Role role) const { return dtypes[static_cast<size_t>(role)]; }
};

using PrecisionOverrides = std::map<Role, DType>;

// What the user asked for: `flag` is the text of --precision ("ROLE=DTYPE,..."), which wins over VT_GDN_OUT_BF16.
PrecisionOverrides user_precision(std::string_view flag);

// Takes no shape and no model, so no two models can differ. Refuses a dtype that the device has no kernels for.
Precision resolve_precision(Device device, const PrecisionOverrides& overrides);

}  // namespace sluice
