// Normalises the layouts of released checkpoints to Matrix. A module's tensors tell its format, since configs name
// modules loosely; the config must only declare that format.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/at_load.h"
#include "checkpoint/integer_rows.h"
#include "checkpoint/quantization.h"
#include "checkpoint/rearranged.h"
#include "tensor/coding.h"
#include "tensor/excerpt.h"

namespace sluice {
namespace {

constexpr std::string_view kE4m3 = "F8_E4M3";
constexpr std::string_view kBytes = "U8";
constexpr std::string_view kWords = "I32";

using Order = std::shared_ptr<const std::vector<int32_t>>;

struct ByContent {
  bool operator()(const Order& a, const Order& b) const { return *a < *b; }
};

TensorShape stored_shape(const MatrixSpec& spec) {
  return spec.transposed ? TensorShape{spec.cols, spec.rows} : TensorShape{spec.rows, spec.cols};
}

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(const std::filesystem::path& folder, const Config& config, bool round_to_fp8)
      : folder_(folder.string()),
        quantization_(read_quantization(folder, config)),
        unread_(map_safetensors(folder)),
        round_to_fp8_(round_to_fp8) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    const Tensor codes = take(codes_name(module));
    if (unread_.contains(module + ".comfy_quant")) return from_comfyui(module, codes, spec);
    if (codes.dtype == kWords || codes.dtype == "I8")
      return integers(module, codes, spec, integer_scheme(module, codes, spec));
    if (codes.dtype != kBytes && codes.dtype != kE4m3) {
      const bool is_kernel = codes.shape.size() > 2 && codes.shape[0] == spec.rows && !spec.transposed;
      if (!is_kernel || codes.elements != int64_t{spec.rows} * spec.cols) check_shape(codes, stored_shape(spec));
      return as_asked(unquantised(module, codes, 1, spec), spec);
    }
    Matrix matrix = codes.dtype == kE4m3 ? fp8(module, codes, spec)
                    : quantization_.scheme_of(module, WeightFormat::mxfp4) && is_of(module + ".weight_scale", kBytes)
                        ? mxfp4(module, codes, spec)
                        : nvfp4(module, codes, spec);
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

  bool has_matrix(const std::string& module) const override { return unread_.contains(codes_name(module)); }

  std::optional<float> scale(const std::string& name) override {
    if (!unread_.contains(name)) return std::nullopt;
    const float value = scalar(take(name));
    return value > 0 ? std::optional(value) : std::nullopt;  // quantisers leave 0 or -1 where they did not calibrate
  }

  std::optional<Matrix> stack(const std::string& name, int count, const MatrixSpec& each) override {
    if (unread_.contains(name + "_blocks")) return mxfp4_stack(name, count, each);
    if (!unread_.contains(name)) return std::nullopt;
    const Tensor tensor = take(name);
    // Qwen3-VL's experts have been saved both ways.
    MatrixSpec stored = each;
    if (each.rows != each.cols && tensor.shape == TensorShape{count, each.rows, each.cols}) stored.transposed = false;
    TensorShape shape = stored_shape(stored);
    shape.insert(shape.begin(), count);
    check_shape(tensor, shape);
    return as_asked(unquantised(name, tensor, count, stored), each);
  }

  void skip(const std::string& name) override { skipped_.insert(name); }

  void finish() const override {
    std::vector<std::string_view> left;
    for (const auto& entry : unread_) {
      if (!is_skipped(entry.first)) left.emplace_back(entry.first);
    }
    if (!left.empty()) {
      const std::string others = left.size() > 1 ? sluice::format(" or {} more", left.size() - 1) : "";
      mismatch(sluice::format("no part of the model uses the tensor {}{}", std::ranges::min(left), others));
    }
    if (!quantization_.groups.empty() && !any_quantised_) {
      mismatch("the config declares a quantisation, but no weight is quantised");
    }
    if (any_activation_scale_) log::info("NVFP4 and integer layers run weight-only, so their input scales go unused");
  }

 private:
  struct Tensor : StoredTensor {
    std::string name;
  };

  [[noreturn]] void mismatch(std::string_view cause) const {
    fail("{}: {}; check that config.json and the weights come from the same release", folder_, cause);
  }

  std::string codes_name(const std::string& module) const {
    for (const char* suffix : {".weight_packed", ".qweight"}) {
      if (unread_.contains(module + suffix)) return module + suffix;
    }
    return module + ".weight";
  }

  // Itself, or a module that it lies in.
  bool is_skipped(std::string_view name) const {
    for (size_t end = name.size(); end != std::string_view::npos; end = name.rfind('.')) {
      name = name.substr(0, end);
      if (skipped_.contains(name)) return true;
    }
    return false;
  }

  bool is_of(const std::string& name, std::string_view dtype) const {
    const auto found = unread_.find(name);
    return found != unread_.end() && found->second.dtype == dtype;
  }

  Matrix as_asked(Matrix matrix, const MatrixSpec& spec) const {
    if (!round_to_fp8_ || !takes_quantization(matrix.name, spec)) return matrix;
    return rounded_to_fp8(std::move(matrix));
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

  Matrix unquantised(const std::string& name, const Tensor& tensor, int count, const MatrixSpec& each) const {
    constexpr std::array kFormats{WeightFormat::f32, WeightFormat::f16, WeightFormat::bf16};
    Matrix matrix =
        view(name, kFormats.at(static_cast<size_t>(float_dtype(tensor))), tensor, {count * each.rows, each.cols});
    return each.transposed ? from_transposed(std::move(matrix), each.rows) : matrix;
  }

  int mxfp4_blocks(const std::string& name, const MatrixSpec& spec) const {
    if (!quantization_.uses(WeightFormat::mxfp4))
      mismatch(name + " is stored as mxfp4, which the config does not declare");
    if (spec.cols % kChunkCols != 0)
      mismatch(sluice::format("{} has {} columns, not a multiple of 32", name, spec.cols));
    return spec.cols / kChunkCols;
  }

  Matrix mxfp4(const std::string& module, const Tensor& codes, const MatrixSpec& spec) {
    check_shape(codes, {spec.rows, spec.cols / 2});
    const Tensor scales = take_integers(module + ".weight_scale", kBytes, {spec.rows, mxfp4_blocks(module, spec)});
    return from_mxfp4_arrays(module, spec.rows, spec.cols, codes, scales);
  }

  Matrix mxfp4_stack(const std::string& name, int count, const MatrixSpec& each) {
    const int blocks = mxfp4_blocks(name, each);
    const Tensor codes = take_integers(name + "_blocks", kBytes, {count, each.rows, blocks, kChunkCols / 2});
    const Tensor scales = take_integers(name + "_scales", kBytes, {count, each.rows, blocks});
    any_quantised_ = true;
    return from_mxfp4_arrays(name, count * each.rows, each.cols, codes, scales);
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

  Tensor take_integers(const std::string& name, std::string_view dtype, const TensorShape& shape) {
    Tensor tensor = take(name);
    if (tensor.dtype != dtype) mismatch(sluice::format("{} has dtype {}, but must be {}", name, tensor.dtype, dtype));
    check_shape(tensor, shape);
    return tensor;
  }

  // Sorts the columns into whole groups. Nothing if they already are.
  Order column_order(const std::string& name, const MatrixView& matrix) {
    if (!unread_.contains(name)) return nullptr;
    const Tensor groups = take_integers(name, kWords, {matrix.cols});
    const auto group_of = [&](int64_t col) { return load_unaligned<int32_t>(groups.data.get() + 4 * col); };
    std::vector<int32_t> order(matrix.cols);
    std::iota(order.begin(), order.end(), 0);
    const bool sorted = std::ranges::is_sorted(order, {}, group_of);
    if (!sorted) std::ranges::stable_sort(order, {}, group_of);
    for (int col = 0; col < matrix.cols; ++col) {
      if (group_of(order[col]) != col / matrix.group_cols)
        mismatch(sluice::format("{} does not make groups of {} columns", name, matrix.group_cols));
    }
    return sorted ? nullptr : *orders_.insert(std::make_shared<const std::vector<int32_t>>(std::move(order))).first;
  }

  // The width of the codes follows from their shape, and with it the format among those that the config declares.
  Quantization::Scheme integer_scheme(const std::string& module, const Tensor& codes, const MatrixSpec& spec) const {
    const bool wide = codes.elements * (codes.dtype == kWords ? 4 : 1) >= int64_t{spec.rows} * spec.cols;
    const auto own = quantization_.scheme_of(module);
    if (own && is_integer(own->format) && (code_bits(own->format) == 8) == wide) return *own;
    for (const WeightFormat format :
         {wide ? WeightFormat::int8 : WeightFormat::int4, wide ? WeightFormat::uint8 : WeightFormat::uint4}) {
      if (const auto scheme = quantization_.scheme_of(module, format)) return *scheme;
    }
    mismatch(sluice::format("{} is stored as int{}, which the config does not declare", module, wide ? 8 : 4));
  }

  Matrix integers(const std::string& module, const Tensor& codes, const MatrixSpec& spec,
                  const Quantization::Scheme& scheme) {
    using Layout = IntegerTensors::Layout;
    if (spec.cols % kChunkCols != 0)
      mismatch(sluice::format("{} has {} columns, not a multiple of 32", module, spec.cols));
    Matrix matrix{{.format = scheme.format, .rows = spec.rows, .cols = spec.cols}, module};
    matrix.group_cols = scheme.group_cols == 0 ? spec.cols : std::min(scheme.group_cols, spec.cols);
    const int groups = ceil_div(spec.cols, matrix.group_cols);
    const int per_word = 32 / code_bits(matrix.format);

    const bool transposed = quantization_.method == "awq" || quantization_.method == "gptq";
    const Tensor scales = take(module + (transposed ? ".scales" : ".weight_scale"));
    matrix.scale_dtype = float_dtype(scales);
    IntegerTensors tensors{.codes = codes, .scales = scales};
    if (transposed) {
      const bool awq = quantization_.method == "awq";
      tensors.layout = awq ? Layout::awq : quantization_.gptq_v2 ? Layout::gptq_v2 : Layout::gptq;
      if (codes.dtype != kWords || spec.rows % per_word != 0) mismatch(module + " does not fill whole words of I32");
      check_shape(codes,
                  awq ? TensorShape{spec.cols, spec.rows / per_word} : TensorShape{spec.cols / per_word, spec.rows});
      check_shape(scales, {groups, spec.rows});
      tensors.zeros = take_integers(module + ".qzeros", kWords, {groups, spec.rows / per_word});
    } else {
      const bool packed = codes.dtype == kWords;
      tensors.layout = packed ? Layout::packed : Layout::signed_bytes;
      check_shape(codes, {spec.rows, packed ? spec.cols / per_word : spec.cols});
      if (scales.elements != 1 || (packed && has_zero_points(matrix.format))) check_shape(scales, {spec.rows, groups});
      if (has_zero_points(matrix.format)) {
        tensors.zeros = take_integers(module + ".weight_zero_point", codes.dtype,
                                      packed ? TensorShape{ceil_div(spec.rows, per_word), groups} : scales.shape);
      }
    }
    matrix.input_order = column_order(module + (transposed ? ".g_idx" : ".weight_g_idx"), matrix);
    attach_integers(matrix, std::move(tensors));

    // AutoGPTQ writes a bias of zeros for a layer that has none.
    if (const auto bias = unread_.find(module + ".bias"); bias != unread_.end()) {
      const std::vector<float> values = finite_values({bias->second, bias->first});
      if (std::ranges::count(values, 0) == std::ssize(values)) skip(bias->first);
    }
    for (const char* name : {".weight_shape", ".input_zero_point"}) unread_.erase(module + name);
    any_activation_scale_ |= unread_.erase(module + ".input_scale") > 0;
    any_quantised_ = true;
    return matrix;
  }

  Matrix tiled_nvfp4(const std::string& module, const Tensor& codes, const MatrixSpec& spec) {
    if (spec.cols % kNvfp4Group != 0) mismatch(module + " is not NVFP4, which has whole groups of 16 columns");
    check_shape(codes, {spec.rows, spec.cols / 2});
    const Tensor scales =
        take_integers(module + ".weight_scale", kE4m3,
                      {round_up(spec.rows, kScaleTileRows), round_up(spec.cols / kNvfp4Group, kScaleTileGroups)});
    Matrix matrix = from_tiled_nvfp4(module, spec.rows, spec.cols, codes, scales);
    matrix.scale = scalar(take(module + ".weight_scale_2"));
    return matrix;
  }

  // ComfyUI's files declare nothing in a config. Each module has a tensor of JSON that names its format.
  Matrix from_comfyui(const std::string& module, const Tensor& codes, const MatrixSpec& spec) {
    const Tensor marker = take(module + ".comfy_quant");
    if (marker.dtype != kBytes) mismatch(marker.name + " must be U8");
    const std::string_view json(reinterpret_cast<const char*>(marker.data.get()), marker.elements);
    const Config settings = Config::parse(json, folder_ + ", in " + marker.name);
    settings.forbid("convrot");
    const std::string name = settings.choice("format", {"nvfp4", "float8_e4m3fn", "int8_tensorwise"});
    if (codes.dtype != (name == "nvfp4" ? kBytes : name == "float8_e4m3fn" ? kE4m3 : "I8")) {
      settings.refuse("format", "the weight has dtype " + codes.dtype);
    }
    Matrix matrix = codes.dtype == kBytes ? tiled_nvfp4(module, codes, spec)
                    : codes.dtype == kE4m3
                        ? fp8(module, codes, spec)
                        : integers(module, codes, spec, {.format = WeightFormat::int8, .group_cols = 0});
    any_quantised_ = true;
    unread_.erase(module + ".input_scale");
    // AWQ's scales of the input, where no norm could take them.
    const std::string smoothing = module + ".pre_quant_scale";
    return unread_.contains(smoothing) ? scaled_columns(matrix, vector(smoothing, {{spec.cols}})) : matrix;
  }

  std::string folder_;
  Quantization quantization_;
  StoredTensors unread_;
  bool round_to_fp8_;
  std::set<Order, ByContent> orders_;
  std::set<std::string, std::less<>> skipped_;
  bool any_quantised_ = false;
  bool any_activation_scale_ = false;
};

}  // namespace

std::unique_ptr<Checkpoint> stored_checkpoint(const std::filesystem::path& folder, const Config& config,
                                              bool round_to_fp8) {
  return std::make_unique<StoredCheckpoint>(folder, config, round_to_fp8);
}

}  // namespace sluice
