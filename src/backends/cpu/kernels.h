#pragma once

#include <string_view>

#include "backends/cpu/backend.h"
#include "backends/cpu/panels.h"
#include "runtime/ops.h"
#include "tensor/precision.h"

// The inner loops, which simd/ compiles once for each instruction set. They know nothing of threads, steps or pages.
// Lengths are multiples of kBlockCols, unless a kernel takes any.
namespace sluice::cpu {

// Rows of activations in the order and the dtype in which a Multiplier reads them.
struct Staged {
  float* data = nullptr;
  int rows = 0;
  int cols = 0;
};

// y[r][i] = row_scales[i] * dot(x[r], weights[i]) + biases[i] + addend[r][i], for each row i of a group.
struct Product {
  Staged x;
  Group weights;
  float* y = nullptr;
  int64_t stride = 0;                // of y and addend
  const float* addend = nullptr;     // may be y, or absent
  const std::byte* ahead = nullptr;  // memory laid out like weights.data, which is prefetched at the pace of the work
  const float* biases = nullptr;     // or none
  int64_t second_stream = 0;  // for f16 in tiles of one panel: half of what is prefetched lies this far from `ahead`
};

constexpr int kMostBlockRows = 256;

// One way to compute a Product.
struct Multiplier {
  int tile_rows = 1;       // `multiply` is fastest for multiples of this, and may read staged rows up to one
  int block_elements = 0;  // this many staged activations stay in the second-level cache

  // Copies x, normalised if there is a norm, into a row of `to`.
  void (*stage)(const float* x, const op::RmsNorm* norm, const Staged& to, int row) = nullptr;
  void (*multiply)(const Product& product) = nullptr;  // of at most kMostBlockRows rows
  int (*tile_panels)(int rows) = nullptr;              // `multiply` takes any multiple of this many panels
};

// Decodes `cols` columns of each panel, without the row scales, into neighbouring panels of f32 or of bf16.
using Expander = void (*)(const Group& weights, int cols, std::byte* to);

// Instructions that multiply pairs of bf16. They need a multiple of 32 columns.
struct Bf16Kernels {
  Multiplier multiplier;
  Expander expand = nullptr;
  // From how many rows on they are the fastest choice, for weights of bf16, of FP8, and of integer levels.
  int bf16_rows = 0, fp8_rows = 0, integer_rows = 0;
};

// y = activation(x) * factors, as Activation defines a gated unit, for rows of any length.
struct Gating {
  Activation activation = Activation::none;
  const float* x = nullptr;
  const float* factors = nullptr;  // or none
  float* y = nullptr;
  int cols = 0;
  int rows = 1;
  int64_t stride = 0;  // of x and factors
  int64_t y_stride = 0;
};

// One group of an op::Norm, of any length.
struct Standardisation {
  int count = 0;
  float eps = 0;
  const float* scales = nullptr;
  const float* biases = nullptr;  // or none
  bool centred = false;
};

// One query row's softmax over the keys seen so far (Milakov and Gimelshein, arXiv 1805.02867).
struct RunningSoftmax {
  float largest = 0;
  float sum = 0;
};

// A causal convolution and SiLU over some channels of one sequence.
struct Convolution {
  const float* x = nullptr;
  const float* taps = nullptr;    // [width, channels], oldest first
  const float* biases = nullptr;  // or none
  float* history = nullptr;       // width - 1 inputs, then those of the drafts that followed them
  int64_t stride = 0;             // of x and history
  int accepted = 0;               // how many of those drafts precede x
  int drafts = 0;                 // the last rows of x
  int width = 0;
  int rows = 0;
  int channels = 0;
  float* y = nullptr;  // [rows, channels]
  float length = 0;    // to which each row of y is scaled, unless it is 0
};

constexpr int kWidestStrip = 32;
constexpr int kFoldRows = 6;  // this many updates are applied to the checkpoint at once

// The shape of one value head of an op::GatedDelta.
struct RecurrentHead {
  op::GatedDelta::Rule rule = op::GatedDelta::Rule::gdn;
  int key_dim = 0;
  int value_dim = 0;

  constexpr bool decays_by_column() const { return rule == op::GatedDelta::Rule::kda; }
  constexpr int64_t padded_values() const { return round_up(value_dim, kWidestStrip); }
  constexpr int64_t state_floats() const { return key_dim * padded_values(); }
  constexpr int64_t entry_floats() const {
    return padded_values() + key_dim + (decays_by_column() ? key_dim : kBlockCols);
  }
  constexpr int64_t scratch_floats() const { return (key_dim + padded_values()) * 2 * kFoldRows; }
};

// Runs it for one sequence. The state is a checkpoint and a log of later updates, in which drafts always come last, so
// that rejecting them only shortens it.
struct Recurrence {
  RecurrentHead head;
  float* state = nullptr;  // in a layout of the kernel's own
  float* log = nullptr;    // with room for kFoldRows entries and the drafts
  int logged = 0;
  int drafts = 0;  // the last rows
  int rows = 0;
  const float *q = nullptr, *k = nullptr, *v = nullptr;
  const float* steps = nullptr;  // the weight of each row's update
  // A decay is exp(-decay_rate * softplus(a + dt_bias)), with one `a` for each row or for each of its columns.
  const float *a = nullptr, *dt_bias = nullptr;
  int64_t a_stride = 0;
  float decay_rate = 0;
  float* y = nullptr;  // S q
  int64_t stride = 0;  // of y
  float* scratch = nullptr;
};

struct Kernels {
  std::string_view name;  // set by kernels_for
  Multiplier floats;
  Expander expand;
  int expanding_rows;                       // from which decoding FP8 once for all tiles beats decoding it in each
  const FormatTable<Multiplier>* integers;  // round activations to int8, for the formats with integer levels
  const Bf16Kernels* bf16;                  // or none

  const Bf16Kernels* bf16_for(const Precision& precision) const {
    return precision[Role::batched_product] == DType::bf16 ? bf16 : nullptr;
  }

  void normalise(const float* x, const op::RmsNorm& norm, float* y) const {
    standardise(x, {static_cast<int>(norm.scale.size()), norm.eps, norm.scale.data()}, y);
  }

  // These take any length.
  void (*standardise)(const float* x, const Standardisation& how, float* y);
  void (*activate)(const Gating& gating);
  void (*gate_with_sigmoid)(const float* x, const float* gates, int count, float* y);
  void (*soft_cap)(float* x, float cap, int count);
  void (*scale)(const float* x, float factor, int count, float* y);
  void (*add_scaled)(const float* x, float factor, int count, float* y);
  void (*rotate)(float* x, const float* cosines, const float* sines, int pairs, bool interleaved);

  void (*to_f16)(const float* x, int count, uint16_t* y);  // saturates

  // Takes the first `visible` of a page's scores into `softmax`, and stages their weights as a row of `weights`,
  // which may be narrower than a page. `sums` are the `dim` weighted values so far, which it rescales to match.
  void (*weigh_page)(const float* scores, int visible, RunningSoftmax& softmax, const Staged& weights, int row,
                     float* sums, int dim);

  void (*convolve)(const Convolution& convolution);
  int (*recur)(const Recurrence& recurrence);  // returns the log's length without the drafts

  float (*largest)(const float* x, int count);
  double (*exponentiate)(const float* x, float shift, float factor, int count,
                         float* y);  // sum of exp((x - shift) factor)
};

// Nothing if this processor lacks the instruction set.
const Kernels* kernels_for(InstructionSet instruction_set);

}  // namespace sluice::cpu
