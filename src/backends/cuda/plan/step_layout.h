#pragma once

#include <array>
#include <compare>
#include <optional>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/step_view.h"
#include "backends/cuda/plan/memory.h"

// How a step is described to the device.
namespace sluice::cuda {

// The shape that a step is planned and launched for. Kernels read the true counts from the StepView.
struct Bucket {
  int decode_rows = 0;
  int prefill_rows = 0;
  int readouts = 0;
  int decodes = 0;                  // sequences
  bool drafts = false;              // whether any of them has more than one row
  int passes = 0;                   // of the drafter
  std::optional<Token> mask_token;  // of a block drafter

  static Bucket of(const Program& program, const StepShape& shape);

  int rows() const { return decode_rows + prefill_rows; }
  Bucket pass() const;

  auto operator<=>(const Bucket&) const = default;
};

// What a program's ops want to be told of a step.
struct StepNeeds {
  std::array<int, 2> attention_blocks{1, 1};  // that decoding launches for each key range, without a window and with
  int window = 0;                             // the widest
  bool extras = false;
  int feature_width = 0;
  int pooled_width = 0;

  void attend(int blocks, int layer_window);
};

// Pinned memory with a step's Step::features back to back, and room for the vectors of its pools.
struct HostVectors {
  const float* features = nullptr;
  float* pooled = nullptr;
};

// An inbox holds the model's StepView, one for each pass of the drafter, and the RunStarts.
class StepLayout {
 public:
  StepLayout(const Gpu& gpu, const Bucket& bucket, int slots, const StepNeeds& needs);

  const Bucket& bucket() const { return bucket_; }
  int parallel_ranges(bool windowed) const { return parallel_ranges_[windowed ? 1 : 0]; }
  int max_chunks() const { return bucket_.prefill_rows / kChunkRows + max_prefills_; }
  int max_sequences() const { return bucket_.decodes + max_prefills_; }
  int copied_bytes() const { return pass_offset(bucket_.passes); }
  int bytes() const { return copied_bytes() + max_sequences() * static_cast<int>(sizeof(RunStart)); }

  // Without their `runs`.
  StepView view(const void* base) const;
  StepView pass_view(const void* base, int pass) const;

  // Describes `step` in `inbox`, and returns the model's counts.
  StepCounts write(const Step& step, std::byte* inbox, const HostVectors& vectors) const;

 private:
  int pass_offset(int pass) const { return model_bytes_ + pass * pass_bytes_; }
  StepView take_view(Bump& bump, const Bucket& bucket) const;
  void write_extras(const Step& step, const float* features, RowExtras* extras) const;
  int write_pools(const Step& step, float* vectors, const StepView& view, const StepCounts& counts) const;
  void write_passes(const Step& step, std::byte* inbox) const;

  Bucket bucket_;
  StepNeeds needs_;
  std::array<int, 2> parallel_ranges_;
  int max_prefills_;
  int query_tile_rows_;
  int model_bytes_ = 0, pass_bytes_ = 0;
};

}  // namespace sluice::cuda
