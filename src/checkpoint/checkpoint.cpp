#include "checkpoint/checkpoint.h"

#include "base/ascii.h"
#include "base/error.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/quantization.h"

namespace sluice {

std::unique_ptr<Checkpoint> open_checkpoint(const ModelFiles& files, const Config& config,
                                            const WeightOptions& options) {
  std::string wanted = lower_case(options.quantization);
  const std::string method = files.gguf() ? "gguf" : read_quantization(files.path(), config).method;
  if (!method.empty()) {
    // vLLM's names for a method go on with a kernel's or a type's, as awq_marlin and modelopt_fp4 do.
    if (!wanted.empty() && !wanted.starts_with(method)) {
      fail("--quantization is {}, but {} is already quantised, as {}; leave the flag out", wanted,
           files.path().string(), method);
    }
    wanted.clear();
  }
  if (files.gguf()) return gguf::checkpoint(files.gguf());
  if (options.dummy) return synthetic_checkpoint(files.path(), config, wanted);
  if (!wanted.empty() && wanted != "fp8") {
    fail("--quantization is {}, but only fp8 can be applied at load; name a release that is quantised so", wanted);
  }
  return stored_checkpoint(files.path(), config, /*round_to_fp8=*/!wanted.empty());
}

}  // namespace sluice
