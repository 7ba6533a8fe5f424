// Normalises the layouts of released checkpoints to Matrix. A module's tensors tell its format, since configs name
// modules loosely; the config must only declare that format.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/quantization.h"

namespace sluice {
namespace {

constexpr std::string_view kE4m3 = "F8_E4M3";
constexpr std::string_view kBytes = "U8";

bool is_within(std::string_view name, std::string_view module) {
  return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
}

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(const std::filesystem::path& folder, const Config& config)
      : folder_(folder.string()), quantization_(read_quantization(folder, config)), unread_(map_safetensors(folder)) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    const bool packed = unread_.contains(module + ".weight_packed");
    const Tensor codes = take(module + (packed ? ".weight_packed" : ".weight"));
    if (codes.dtype != kBytes && codes.dtype != kE4m3) {
      check_shape(codes, {spec.rows, spec.cols});
      return unquantised(module, codes, spec);
    }
    Matrix matrix = codes.dtype == kBytes ? nvfp4(module, codes, spec) : fp8(module, codes, spec);
    const auto scheme = quantization_.scheme_of(module, matrix.format);
    if (!scheme) {
      mismatch(sluice::format("{} is stored as {}, which the config does not declare", module, name_of(matrix.format)));
    }
    any_quantised_ = true;
    matrix.input_rounding = scheme->input_rounding;
    if (matrix.input_rounding == InputRounding::fp8_static) {
      const std::optional<float> input_scale = scale(module + ".input_scale");
      matrix.input_scale = input_scale.value_or(1);
      if (!input_scale) matrix.input_rounding = InputRounding::none;
    }
    for (const char* name : {".input_scale", ".input_global_scale"}) {
      any_activation_scale_ |= unread_.erase(module + name) > 0 && matrix.format == WeightFormat::nvfp4;
    }
    return matrix;
  }

  std::vector<float> vector(const std::string& name, const VectorSpec& spec) override {
    const Tensor tensor = take(name);
    check_shape(tensor, spec.shape);
    return finite_values(tensor);
  }

  bool has_matrix(const std::string& module) const override {
    return unread_.contains(module + ".weight") || unread_.contains(module + ".weight_packed");
  }

  std::optional<float> scale(const std::string& name) override {
    if (!unread_.contains(name)) return std::nullopt;
    const float value = scalar(take(name));
    return value > 0 ? std::optional(value) : std::nullopt;  // quantisers leave 0 or -1 where they did not calibrate
  }

  std::optional<Matrix> stack(const std::string& name, int count, const MatrixSpec& each) override {
    if (!unread_.contains(name)) return std::nullopt;
    const Tensor tensor = take(name);
    check_shape(tensor, {count, each.rows, each.cols});
    return unquantised(name, tensor, {.rows = count * each.rows, .cols = each.cols});
  }

  void skip(const std::string& name) override { skipped_.push_back(name); }

  void finish() const override {
    std::vector<std::string_view> left;
    for (const auto& entry : unread_) {
      const auto covers = [&](const std::string& module) { return is_within(entry.first, module); };
      if (std::ranges::none_of(skipped_, covers)) left.emplace_back(entry.first);
    }
    if (!left.empty()) {
      const std::string others = left.size() > 1 ? sluice::format(" or {} more", left.size() - 1) : "";
      mismatch(sluice::format("no part of the model uses the tensor {}{}", std::ranges::min(left), others));
    }
    if (!quantization_.groups.empty() && !any_quantised_) {
      mismatch("the config declares a quantisation, but no weight is quantised");
    }
    if (any_activation_scale_) log::info("NVFP4 layers run weight-only, so their input scales go unused");
  }

 private:
  struct Tensor : StoredTensor {
    std::string name;
  };

  [[noreturn]] void mismatch(std::string_view cause) const {
    fail("{}: {}; check that config.json and the weights come from the same release", folder_, cause);
  }

  Tensor take(std::string name) {
    auto entry = unread_.extract(name);
    if (entry.empty()) mismatch(sluice::format("the tensor {} is missing", name));
    return {std::move(entry.mapped()), std::move(name)};
  }

  void check_shape(const Tensor& tensor, const TensorShape& shape) const {
    if (tensor.shape == shape) return;
    mismatch(sluice::format("{} has shape {}, but the config implies {}", tensor.name, to_text(tensor.shape),
                            to_text(shape)));
  }

  DType float_dtype(const Tensor& tensor) const {
    if (tensor.dtype == "BF16") return DType::bf16;
    if (tensor.dtype == "F16") return DType::f16;
    if (tensor.dtype == "F32") return DType::f32;
    mismatch(sluice::format("{} has dtype {}, but must be BF16, F16 or F32", tensor.name, tensor.dtype));
  }

  [[noreturn]] void damaged(const Tensor& tensor, float value) const {
    fail("{}: {} holds the value {}, so the file is damaged; download it again", folder_, tensor.name, value);
  }

  std::vector<float> finite_values(const Tensor& tensor) const {
    const DType dtype = float_dtype(tensor);
    std::vector<float> values(tensor.elements);
    for (int64_t i = 0; i < tensor.elements; ++i) {
      values[i] = load_float(dtype, tensor.data.get(), i);
      if (!std::isfinite(values[i])) damaged(tensor, values[i]);
    }
    return values;
  }

  float scalar(const Tensor& tensor) const {
    if (tensor.elements != 1) check_shape(tensor, {});
    return finite_values(tensor).front();
  }

  float positive_scalar(const Tensor& tensor) const {
    const float value = scalar(tensor);
    if (value <= 0) damaged(tensor, value);
    return value;
  }

  static Matrix view(const std::string& name, WeightFormat format, const Tensor& codes, const MatrixSpec& spec) {
    return {
        {.format = format, .rows = spec.rows, .cols = spec.cols, .codes = codes.data.get()}, name, codes.data, true};
  }

  // The scales may lie in another file than the codes.
  static void attach_scales(Matrix& matrix, const Tensor& scales, DType dtype) {
    matrix.scales = scales.data.get();
    matrix.scale_dtype = dtype;
    using Owner = decltype(matrix.owner);
    matrix.owner = std::make_shared<std::pair<Owner, Owner>>(matrix.owner, scales.data);
  }

  Matrix unquantised(const std::string& name, const Tensor& tensor, const MatrixSpec& spec) const {
    constexpr std::array kFormats{WeightFormat::f32, WeightFormat::f16, WeightFormat::bf16};
    return view(name, kFormats.at(static_cast<size_t>(float_dtype(tensor))), tensor, spec);
  }

  Matrix nvfp4(const std::string& module, const Tensor& codes, const MatrixSpec& spec) {
    check_shape(codes, {spec.rows, spec.cols / 2});
    const Tensor scales = take(module + ".weight_scale");
    if (scales.dtype != kE4m3 || spec.cols % kNvfp4Group != 0) {
      mismatch(sluice::format("{} is not NVFP4, which has an {} scale for every 16 columns", module, kE4m3));
    }
    check_shape(scales, {spec.rows, spec.cols / kNvfp4Group});
    Matrix matrix = view(module, WeightFormat::nvfp4, codes, spec);
    attach_scales(matrix, scales, DType::fp8);
    // compressed-tensors stores a divisor, and ModelOpt a multiplier.
    matrix.scale = codes.name.ends_with("_packed") ? 1 / positive_scalar(take(module + ".weight_global_scale"))
                                                   : scalar(take(module + ".weight_scale_2"));
    return matrix;
  }

  Matrix fp8(const std::string& module, const Tensor& codes, const MatrixSpec& spec) {
    check_shape(codes, {spec.rows, spec.cols});
    // weight_scale_inv multiplies too, despite its name.
    const bool named_inverse = unread_.contains(module + ".weight_scale_inv");
    const Tensor scales = take(module + (named_inverse ? ".weight_scale_inv" : ".weight_scale"));
    const TensorShape blocks{ceil_div(spec.rows, kFp8Block), ceil_div(spec.cols, kFp8Block)};
    Matrix matrix = view(module, WeightFormat::fp8, codes, spec);
    if (quantization_.uses(WeightFormat::fp8_block) && (scales.shape == blocks || named_inverse)) {
      check_shape(scales, blocks);
      matrix.format = WeightFormat::fp8_block;
    } else if (scales.elements == 1) {
      matrix.scale = scalar(scales);
      return matrix;
    } else if (scales.shape != TensorShape{spec.rows}) {
      check_shape(scales, {spec.rows, 1});
    }
    attach_scales(matrix, scales, float_dtype(scales));
    return matrix;
  }

  std::string folder_;
  Quantization quantization_;
  StoredTensors unread_;
  std::vector<std::string> skipped_;
  bool any_quantised_ = false;
  bool any_activation_scale_ = false;
};

}  // namespace

std::unique_ptr<Checkpoint> stored_checkpoint(const std::filesystem::path& folder, const Config& config) {
  return std::make_unique<StoredCheckpoint>(folder, config);
}

}  // namespace sluice
