#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/file.h"

namespace sluice::gguf {

// Whether it is a sound GGUF file of a family whose tower Sluice can run.
bool takes_projector(const std::filesystem::path& model);

// Qwen's vision tower, which llama.cpp's converter writes to a file of its own, named mmproj.
class Projector {
 public:
  // The file beside `model` that fits it, if there is one. Of several, one with the model's general.name comes first.
  static std::optional<Projector> find(const std::shared_ptr<const File>& model);

  // What config.json gains, and preprocessor_config.json.
  std::string config_json() const;
  Config preprocessing() const;

  // The model's weights, with the tower's under model.visual.
  std::unique_ptr<Checkpoint> added_to(std::unique_ptr<Checkpoint> weights) const;

 private:
  Projector(std::shared_ptr<const File> model, std::shared_ptr<const File> file);

  bool fits() const;
  bool is_namesake() const;

  std::shared_ptr<const File> model_, file_;
  std::vector<int> taps_;  // the layers that deepstack takes
};

}  // namespace sluice::gguf
