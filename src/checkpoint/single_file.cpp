#include "checkpoint/single_file.h"

#include "base/ascii.h"
#include "checkpoint/gguf/projector.h"
#include "checkpoint/gguf/translation.h"

namespace sluice {

std::unique_ptr<Checkpoint> single_file_checkpoint(const std::filesystem::path& file, const Config& config) {
  if (lower_case(file.extension().string()) == ".safetensors") return stored_checkpoint(file, config);
  const auto opened = std::make_shared<const gguf::File>(file);
  if (!opened->tensors().contains("token_embd.weight")) return gguf::verbatim_checkpoint(opened);
  const std::optional<gguf::Projector> projector = gguf::Projector::find(opened);
  return projector ? projector->added_to(gguf::checkpoint(opened)) : gguf::checkpoint(opened);
}

}  // namespace sluice
