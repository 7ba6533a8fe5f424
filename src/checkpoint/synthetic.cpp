#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/recipes.h"
#include "tensor/coding.h"

namespace sluice {
namespace {

// So large that the token dominates the residual stream, which keeps the routing of experts uniform in every layer.
constexpr float kEmbeddingRms = 16;

// Inputs up to 64 fit in E4M3.
constexpr float kInputScale = 64.0F / 448;

// Matrices are only described, and vectors are small: 2.4 trillion parameters take under a tenth of this.
constexpr int64_t kMaxDescriptionBytes = int64_t{1} << 29;

WeightFormat unquantised_format(const Config& config) {
  for (const Config& holder : {text_config(config), config}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (!holder.has(key)) continue;
      const std::string name = holder.choice(key, {"bfloat16", "float16", "float32"});
      return name == "float32" ? WeightFormat::f32 : name == "float16" ? WeightFormat::f16 : WeightFormat::bf16;
    }
  }
  return WeightFormat::bf16;
}

class SyntheticCheckpoint final : public Checkpoint {
 public:
  SyntheticCheckpoint(const std::filesystem::path& folder, const Config& config, std::string_view recipe)
      : quantization_(read_quantization(folder, config)), unquantised_(unquantised_format(config)) {
    if (!recipe.empty()) recipe_.emplace(recipe, config);
  }

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    account_for(static_cast<int64_t>(sizeof(Matrix) + module.size()));
    Quantization::Scheme scheme{unquantised_};
    if (spec.use == MatrixUse::projection) scheme = quantization_.scheme_of(module).value_or(scheme);
    if (recipe_) scheme = recipe_->scheme_of(module, spec).value_or(scheme);
    const WeightFormat format = scheme.format;
    if (const int unit = is_coded(format)                ? kChunkCols
                         : format == WeightFormat::nvfp4 ? kNvfp4Group
                                                         : 1;
        spec.cols % unit != 0) {
      fail("{} is to be {}, but its {} columns are not a multiple of {}", module, name_of(format), spec.cols, unit);
    }
    const float rms = spec.use == MatrixUse::embedding ? kEmbeddingRms : 1 / std::sqrt(static_cast<float>(spec.cols));
    Matrix matrix = synthetic_matrix(module, format, spec.rows, spec.cols, rms,
                                     scheme.group_cols == 0 ? spec.cols : scheme.group_cols);
    if (scheme.act_order) matrix.input_order = scattered_order(spec.cols);
    matrix.input_rounding = scheme.input_rounding;
    if (scheme.input_rounding == InputRounding::fp8_static) matrix.input_scale = kInputScale;
    return matrix;
  }

  std::vector<float> vector(const std::string& tensor, const VectorSpec& spec) override {
    const uint64_t seed = std::accumulate(tensor.begin(), tensor.end(), uint64_t{0}, random_bits);
    const int64_t count = std::accumulate(spec.shape.begin(), spec.shape.end(), int64_t{1}, std::multiplies());
    account_for(count * size_of(DType::f32));
    std::vector<float> values(count);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::lerp(spec.low, spec.high, static_cast<float>(random_bits(seed, i) >> 40) * 0x1p-24F);
    }
    return values;
  }

 private:
  std::shared_ptr<const std::vector<int32_t>> scattered_order(int cols) {
    auto& order = orders_[cols];
    if (order) return order;
    account_for(int64_t{cols} * 4);
    std::vector<int32_t> columns(cols);
    std::iota(columns.begin(), columns.end(), 0);
    for (int i = 1; i < cols; ++i) std::swap(columns[i], columns[random_bits(cols, i) % (i + 1)]);
    return order = std::make_shared<const std::vector<int32_t>>(std::move(columns));
  }

  void account_for(int64_t bytes) {
    description_bytes_ += bytes;
    if (description_bytes_ > kMaxDescriptionBytes) {
      fail(
          "config.json describes a model far too large for any machine; check its counts of layers, heads and experts");
    }
  }

  Quantization quantization_;
  WeightFormat unquantised_;
  std::optional<Recipe> recipe_;
  std::map<int, std::shared_ptr<const std::vector<int32_t>>> orders_;
  int64_t description_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Checkpoint> synthetic_checkpoint(const std::filesystem::path& folder, const Config& config,
                                                 std::string_view recipe) {
  return std::make_unique<SyntheticCheckpoint>(folder, config, recipe);
}

}  // namespace sluice
