#include "backends/cpu/gemm.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/pace.h"

namespace sluice::cpu {
namespace {

constexpr int kFewestBlockRows = 48;
constexpr int kTallestTile = 32;
constexpr int kLargestBlockElements = 320 << 10;

int most_block_rows(int elements, int cols, int tile_rows) {
  return std::max(std::min(elements / cols, kMostBlockRows) / tile_rows * tile_rows,
                  round_up(kFewestBlockRows, tile_rows));
}

// A thread's scratch memory, in floats from its start.
struct ScratchLayout {
  explicit ScratchLayout(int64_t cols)
      : expanded(input_rows + 2 * cols),
        areas(expanded + kGroupRows * cols),
        area_floats(cols * (most_block_rows(kLargestBlockElements, static_cast<int>(cols), 1) + kTallestTile)) {}

  static constexpr int64_t result_floats = int64_t{kMostBlockRows} * kGroupRows;  // the first two arrays
  static constexpr int64_t input_rows = 2 * result_floats;
  int64_t expanded, areas, area_floats;
};

}  // namespace

// Some columns of a job's output.
class Gemm::Task {
 public:
  Task(Gemm& gemm, const Job& job, int thread)
      : kernels_(gemm.kernels_),
        job_(job),
        cols_(job.output.weight->cols),
        layout_(cols_),
        scratch_(reinterpret_cast<float*>(gemm.team_.scratch(thread))),
        areas_(gemm.stagings_[thread].areas) {}

  void run(int index) {
    const Output& output = job_.output;
    const int task_cols = job_.panels * kPanelRows;
    const int first_col = output.weight->first_row_of(index, job_.panels);
    const int width = std::min(task_cols, output.weight->rows - first_col);
    if (width <= 0) return;
    const int64_t corner = job_.first_row * output.stride + first_col;
    float* y = output.y + corner;
    const float* residual = output.residual != nullptr ? output.residual + corner : nullptr;
    const bool activated = output.up != nullptr || output.activation != Activation::none;
    if (!activated && width == task_cols) {
      return multiply(0, first_col, {.y = y, .stride = output.stride, .addend = residual});
    }

    float* first = scratch_;
    multiply(0, first_col, {.y = first, .stride = task_cols});
    if (activated) {
      float* second = output.up != nullptr ? first + ScratchLayout::result_floats : nullptr;
      if (second != nullptr) multiply(1, first_col, {.y = second, .stride = task_cols});
      return kernels_.activate({output.activation, first, second, y, width, job_.rows, task_cols, output.stride});
    }
    for (int64_t row = 0; row < job_.rows; ++row) {
      for (int col = 0; col < width; ++col) {
        const int64_t at = row * output.stride + col;
        y[at] = first[row * task_cols + col] + (residual != nullptr ? residual[at] : 0);
      }
    }
  }

 private:
  // `which` is 0 for the job's `weight`, and 1 for its `up`.
  void multiply(int which, int first_row, Product product) {
    const PackedMatrix& matrix = which == 0 ? *job_.output.weight : *job_.output.up;
    const Method& method = job_.methods[which];
    product.x = staged({job_.block, method.multiplier->stage, matrix.input_order}, which);
    Group& group = product.weights = matrix.group_of(first_row, job_.panels);
    std::array<float, kGroupRows> biases;  // padded, as the panels are
    if (const float* bias = which == 0 ? job_.output.bias : job_.output.up_bias) {
      biases.fill(0);
      product.biases = biases.data();
      std::copy_n(bias + first_row, std::min(kGroupRows, matrix.rows - first_row), biases.data());
    }
    const bool one_pass = matrix.coded || job_.rows <= method.multiplier->tile_rows;
    product.ahead = group.data + (one_pass ? lead_bytes(job_.rows, matrix.coded.has_value()) : matrix.panel_bytes);
    if (method.expand != nullptr) {
      const WeightFormat format = method.expand == kernels_.expand ? WeightFormat::f32 : WeightFormat::bf16;
      auto* expanded = reinterpret_cast<std::byte*>(scratch_ + layout_.expanded);
      method.expand(group, cols_, expanded);
      product.ahead = expanded;
      group = {format, expanded, panel_bytes(format, cols_), group.panels, group.row_scales};
    }
    method.multiplier->multiply(product);
  }

  Staged staged(const Staging& wanted, int which) {
    const int area = areas_[0] == wanted ? 0 : which;
    const Staged x{scratch_ + layout_.areas + area * layout_.area_floats, job_.rows, cols_};
    if (std::exchange(areas_[area], wanted) == wanted) return x;
    const Input& input = job_.input;
    for (int row = 0; row < job_.rows; ++row) {
      const int64_t source = input.gather != nullptr ? input.gather[job_.first_row + row] : job_.first_row + row;
      const float* values = input.data + source * (input.stride > 0 ? input.stride : cols_);
      if (wanted.order == nullptr) {
        wanted.stage(values, input.norm, x, row);
      } else {
        wanted.stage(reordered(values, *wanted.order), nullptr, x, row);
      }
    }
    return x;
  }

  // Normalised too.
  const float* reordered(const float* values, const std::vector<int32_t>& order) {
    float* normalised = scratch_ + ScratchLayout::input_rows;
    float* result = normalised + cols_;
    if (job_.input.norm != nullptr) kernels_.normalise(std::exchange(values, normalised), *job_.input.norm, normalised);
    for (int col = 0; col < cols_; ++col) result[col] = values[order[col]];
    return result;
  }

  const Kernels& kernels_;
  const Job& job_;
  int cols_;
  ScratchLayout layout_;
  float* scratch_;
  std::array<Staging, 2>& areas_;
};

int64_t Gemm::scratch_bytes(int cols) {
  const ScratchLayout layout(cols);
  return 4 * (layout.areas + 2 * layout.area_floats);
}

int64_t Gemm::most_jobs(int64_t matrices, int rows) { return matrices * ceil_div(rows, kFewestBlockRows); }

Gemm::Gemm(const Kernels& kernels, const Precision& precision, Team& team, int64_t most_jobs)
    : kernels_(kernels),
      bf16_(kernels.bf16_for(precision)),
      int8_(precision[Role::quantised_product] == DType::int8),
      team_(team),
      stagings_(team.pool().threads()) {
  jobs_.reserve(most_jobs);
}

Gemm::Method Gemm::method_for(const PackedMatrix& matrix, int rows) const {
  const WeightFormat format = matrix.format;
  const bool fp8 = format == WeightFormat::fp8 || format == WeightFormat::fp8_block;
  if (bf16_ != nullptr && matrix.cols % kChunkCols == 0) {
    if (format == WeightFormat::bf16 && rows >= bf16_->bf16_rows) return {&bf16_->multiplier};
    if ((fp8 && rows >= bf16_->fp8_rows) || (matrix.coded && rows >= bf16_->integer_rows)) {
      return {&bf16_->multiplier, bf16_->expand};
    }
  }
  if (matrix.coded && int8_) return {&(*kernels_.integers)[static_cast<size_t>(format)]};
  return {&kernels_.floats, matrix.coded || (fp8 && rows >= kernels_.expanding_rows) ? kernels_.expand : nullptr};
}

int Gemm::block_height(int rows, const PackedMatrix& matrix) const {
  const Multiplier& multiplier = *method_for(matrix, std::min(rows, kMostBlockRows)).multiplier;
  const int elements = std::min(multiplier.block_elements, kLargestBlockElements);
  const int blocks = ceil_div(rows, most_block_rows(elements, matrix.cols, multiplier.tile_rows));
  return round_up(ceil_div(rows, blocks), multiplier.tile_rows);
}

void Gemm::add_job(const Input& input, const Output& output, int first_row, int rows) {
  const Method first = method_for(*output.weight, rows);
  const Method second = output.up != nullptr ? method_for(*output.up, rows) : first;
  const int panels = std::max(first.multiplier->tile_panels(rows), second.multiplier->tile_panels(rows));
  jobs_.push_back({input, output, first_row, rows, {first, second}, panels, blocks_, tasks_});
  tasks_ += output.weight->groups() * kGroupPanels / panels;
}

void Gemm::run() {
  team_.pool().run(tasks_, [this](int task, int thread) {
    const Job& job = *(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task) - 1);
    Task(*this, job, thread).run(task - job.first_task);
  });
  jobs_.clear();
  tasks_ = 0;
}

}  // namespace sluice::cpu
