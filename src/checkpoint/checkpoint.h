#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model_files.h"
#include "checkpoint/safetensors.h"
#include "tensor/matrix.h"

namespace sluice {

// It chooses the format and the magnitude of synthetic weights.
enum class MatrixUse { projection, router, embedding };

struct MatrixSpec {
  int rows = 0;
  int cols = 0;
  MatrixUse use = MatrixUse::projection;
  bool transposed = false;  // unless it is quantised, it is stored as [cols, rows]
};

// A small tensor that is read as floats. Synthetic values are uniform between `low` and `high`.
struct VectorSpec {
  TensorShape shape;
  float low = 0;
  float high = 0;
};

// A source of weights, by their full names. Blocks reach it through Weights.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // The matrix of a module, which it is named after. A convolution's may have its columns in several dimensions.
  virtual Matrix matrix(const std::string& module, const MatrixSpec& spec) = 0;
  virtual std::vector<float> vector(const std::string& tensor, const VectorSpec& spec) = 0;

  // The rest concerns what only some checkpoints store.
  virtual bool has_matrix(const std::string& /*module*/) const { return false; }
  virtual std::optional<float> scale(const std::string& /*tensor*/) { return std::nullopt; }

  // A tensor of [count, rows, cols] as one matrix of count * rows rows. In MXFP4 it is `tensor`_blocks and _scales.
  virtual std::optional<Matrix> stack(const std::string& /*tensor*/, int /*count*/, const MatrixSpec& /*each*/) {
    return std::nullopt;
  }

  // Declares that a tensor, or everything in a module, is left unread on purpose.
  virtual void skip(const std::string& /*name*/) {}

  // Fails if a tensor was neither read nor skipped.
  virtual void finish() const {}
};

struct WeightOptions {
  bool dummy = false;             // a GGUF file's own weights are used all the same
  std::string_view quantization;  // the value of --quantization, or empty
};

std::unique_ptr<Checkpoint> open_checkpoint(const ModelFiles& files, const Config& config,
                                            const WeightOptions& options);

// The safetensors files of `folder`.
std::unique_ptr<Checkpoint> stored_checkpoint(const std::filesystem::path& folder, const Config& config,
                                              bool round_to_fp8 = false);

// Random weights in the format that the configs, or else the Recipe of that name, prescribe for each module.
std::unique_ptr<Checkpoint> synthetic_checkpoint(const std::filesystem::path& folder, const Config& config,
                                                 std::string_view recipe = {});

}  // namespace sluice
