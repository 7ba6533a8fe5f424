#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantization.h"

namespace sluice {

// How the usual release of one kind is quantised, so that dummy weights can stand in for it at any config's shape.
class Recipe {
 public:
  // `name` is fp8, nvfp4, awq, gptq, q4_k_m or a GGUF type such as q8_0.
  Recipe(std::string_view name, const Config& config);

  // Nothing for a module that stays as it is.
  std::optional<Quantization::Scheme> scheme_of(const std::string& module, const MatrixSpec& spec) const;

 private:
  bool gets_more_bits(const std::string& module, const MatrixSpec& spec) const;

  Quantization::Scheme scheme_;
  bool mixed_ = false;
  int layers_;
  bool tied_;
};

}  // namespace sluice
