#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/rows.h"
#include "checkpoint/gguf/translation.h"
#include "tensor/rows.h"

namespace sluice::gguf {
namespace {

// Removes `prefix`, a number and a dot from the start of `name`, if they are there.
std::optional<int> take_index(std::string_view& name, std::string_view prefix) {
  int index = 0;
  if (!name.starts_with(prefix)) return std::nullopt;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), index);
  if (error != std::errc() || end == name.data() + name.size()) return std::nullopt;
  name.remove_prefix(end + 1 - name.data());
  return index;
}

// Puts a # in the place of a part of `name` that is a number, and returns that.
std::optional<int> take_inner_index(std::string& name) {
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    int index = 0;
    const auto [end, error] = std::from_chars(&name[dot + 1], name.data() + name.size(), index);
    if (error != std::errc()) continue;
    name.replace(dot + 1, end - &name[dot + 1], "#");
    return index;
  }
  return std::nullopt;
}

class GgufCheckpoint final : public Checkpoint {
 public:
  explicit GgufCheckpoint(std::shared_ptr<const File> file)
      : file_(std::move(file)),
        metadata_(*file_),
        architecture_(architecture_of(*file_)),
        layers_(metadata_.layers()) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    const Place place = require(module + ".weight");
    const Tensor& tensor = *place.tensor;
    const Change change = place.name->change;
    if (change == Change::latent_halves) return joined_latent(place, module, spec);
    if (change == Change::gate_halves || change == Change::yes_and_no) return from_two_halves(place, module, spec);
    if (tensor.cols != spec.cols || place.index.value_or(0) >= tensor.count) wrong_shape(place, {spec.rows, spec.cols});
    Part part{.tensor = tensor,
              .first_row = place.index.value_or(0) * tensor.rows +
                           static_cast<int>(offset_in(place, tensor.rows, spec.rows, {spec.rows, spec.cols})),
              .rows = spec.rows,
              .row_order = row_order(change, spec.rows)};
    if (change == Change::value_columns) part.column_order = row_order(Change::value_rows, spec.cols);
    elements_read_[place.stem + place.suffix] += int64_t{spec.rows} * spec.cols;
    return scaled(matrix_of(part, file_, module), place, spec);
  }

  std::vector<float> vector(const std::string& name, const VectorSpec& spec) override {
    const int64_t size = std::accumulate(spec.shape.begin(), spec.shape.end(), int64_t{1}, std::multiplies());
    if (const Place place = find(name); place.name != nullptr && place.name->change == Change::folded) {
      return std::vector<float>(size, 1);
    }
    const Place place = require(name);
    const Change change = place.name->change;
    if (change == Change::bias_halves) return interleaved(place, spec.shape, size);
    const int64_t stored_size = place.tensor->elements();
    const int64_t first = place.index ? *place.index * size : offset_in(place, stored_size, size, spec.shape);
    if (first + size > stored_size) wrong_shape(place, spec.shape);
    const std::vector<float> stored = take_floats(place.stem + place.suffix, *place.tensor, size);
    const int rows = static_cast<int>(spec.shape.front());
    const int64_t cols = size / rows;
    const Shuffle order = row_order(change, rows);
    std::vector<float> values(size);
    for (int row = 0; row < rows; ++row)
      std::copy_n(&stored[first + order.stored(row) * cols], cols, &values[row * cols]);
    for (float& value : values) {
      if (change == Change::norm && architecture_.centres_norms) value -= 1;
      if (change == Change::decay && value > 0) file_->refuse(place.stem, "must not be positive");
      if (change == Change::decay) value = std::log(-value);
    }
    return values;
  }

  bool has_matrix(const std::string& module) const override { return find(module + ".weight").tensor != nullptr; }

  std::optional<float> scale(const std::string& name) override {
    const Place place = find(name);
    if (place.tensor == nullptr) return std::nullopt;
    if (place.tensor->elements() != 1) wrong_shape(place, {1});
    const float value = take_floats(place.stem, *place.tensor, 1).front();
    return value > 0 ? std::optional(value) : std::nullopt;
  }

  void skip(const std::string& name) override {
    if (const Place place = find(name + ".weight"); place.tensor != nullptr) skipped_.insert(place.stem);
    const std::string module = name + ".";
    std::string_view rest = module;
    const std::optional<int> layer = take_index(rest, architecture_.names->layers);
    if (layer && rest.empty()) skipped_layers_.insert(*layer);
  }

  void finish() const override {
    for (const auto& [name, tensor] : file_->tensors()) {
      std::string_view rest = name;
      const int layer = take_index(rest, "blk.").value_or(-1);
      if (layer >= layers_ || skipped_layers_.contains(layer)) continue;
      if (name.starts_with("rope_") || skipped_.contains(name.substr(0, name.rfind('.')))) continue;
      const auto read = elements_read_.find(name);
      if (read == elements_read_.end()) file_->refuse(name, "is a tensor that no part of the model uses");
      if (read->second != tensor.elements())
        file_->refuse(name, "has another number of rows than the metadata implies");
    }
  }

 private:
  struct Place {
    const Name* name = nullptr;
    std::string layer;         // "blk.N.", or empty
    std::string stem, suffix;  // of the tensor's name
    const Tensor* tensor = nullptr;
    bool fused = false;
    std::optional<int> index;  // of an expert or a head
  };

  Place find(std::string_view name) const {
    std::optional<int> block = take_index(name, architecture_.names->layers);
    if (const std::optional<int> drafting = take_index(name, "mtp.layers.")) block = layers_ + *drafting;
    if (name.starts_with("mtp.")) {
      block = layers_;
      name.remove_prefix(4);
    }
    const size_t dot = name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
    Place place{.layer = block ? sluice::format("blk.{}.", *block) : "", .suffix = std::string(name.substr(dot))};
    std::string wanted(name.substr(0, dot));
    place.index = take_inner_index(wanted);
    for (const Names* names : {architecture_.names, &kUsualNames}) {
      for (const Name& entry : block ? names->inside : names->outside) {
        if (entry.hugging_face == wanted && look_up(entry, place)) return place;
      }
    }
    return place;
  }

  // Without success, `place` keeps the first entry that was tried.
  bool look_up(const Name& entry, Place& place) const {
    const bool may_be_fused = !entry.other.empty() && entry.change < Change::gate_halves;
    for (const std::string_view own : {entry.own, may_be_fused ? entry.other : entry.own}) {
      const std::string stem = place.layer + std::string(own);
      place.tensor = metadata_.tensor(stem + place.suffix);
      if (place.tensor == nullptr && place.name != nullptr) continue;
      place.name = &entry;
      place.stem = stem;
      place.fused = own != entry.own;
      if (place.tensor != nullptr) return true;
    }
    return false;
  }

  Place require(const std::string& name) const {
    Place place = find(name);
    if (place.tensor == nullptr) file_->refuse(place.name == nullptr ? name : place.stem + place.suffix, "is missing");
    return place;
  }

  // The other half of what the converter took apart.
  Place partner_of(Place place) const {
    place.stem = place.layer + std::string(place.name->other);
    place.tensor = metadata_.tensor(place.stem + place.suffix);
    if (place.tensor == nullptr) file_->refuse(place.stem + place.suffix, "is missing");
    return place;
  }

  [[noreturn]] void wrong_shape(const Place& place, const TensorShape& implied) const {
    TensorShape shape{place.tensor->rows, place.tensor->cols};
    if (place.tensor->count > 1) shape.insert(shape.begin(), place.tensor->count);
    file_->refuse(place.stem,
                  sluice::format("has shape {}, but the metadata implies {}", to_text(shape), to_text(implied)));
  }

  // Where `own` rows or values start among the `stored` ones.
  int64_t offset_in(const Place& place, int64_t stored, int64_t own, const TensorShape& implied) const {
    const int from_end = place.fused ? place.name->from_end : 0;
    if (place.fused ? stored < own * std::max(from_end, 1) : stored != own) wrong_shape(place, implied);
    return from_end == 0 ? 0 : stored - from_end * own;
  }

  Shuffle row_order(Change change, int rows) const {
    Shuffle order;
    if (change == Change::rotary_pairs && architecture_.pairs_rotary_rows) {
      const int heads = std::max(metadata_.integer("attention.head_count"), 1);
      order = {.outer = 2,
               .inner = metadata_.integer("attention.key_length", metadata_.integer("embedding_length") / heads) / 2};
    } else if (change == Change::gate_halves) {
      const int key_heads = std::max(metadata_.integer("ssm.group_count"), 1);
      order = {.outer = 2, .inner = key_heads, .run = rows / 2 / key_heads};
    } else if (architecture_.tiles_value_heads &&
               (change == Change::value_rows || change == Change::value_scalars || change == Change::decay)) {
      const int key_heads = std::max(metadata_.integer("ssm.group_count"), 1);
      const int heads = std::max(metadata_.integer("ssm.time_step_rank"), 1);
      const int run = change == Change::value_rows ? metadata_.integer("ssm.inner_size") / heads : 1;
      order = {.first = rows - heads * run, .outer = key_heads, .inner = heads / key_heads, .run = run};
    }
    // --hf-overrides can make the model ask for other sizes than the file's.
    const int64_t period = int64_t{order.outer} * order.inner * order.run;
    if (order.first < 0 || period == 0 || (rows - order.first) % period != 0) {
      file_->refuse("the metadata", "gives other heads than the model's config");
    }
    return order;
  }

  Matrix whole(const Place& place, const std::string& name, const Shuffle& order = {}) {
    elements_read_[place.stem + place.suffix] = place.tensor->elements();
    const Part part{.tensor = *place.tensor, .rows = place.tensor->rows * place.tensor->count, .row_order = order};
    return scaled(matrix_of(part, file_, name), place, {});
  }

  Matrix from_two_halves(const Place& place, const std::string& module, const MatrixSpec& spec) {
    const Tensor& tensor = *place.tensor;
    if (tensor.rows != 2 * spec.rows || tensor.cols != spec.cols || tensor.count != 1) {
      wrong_shape(place, {2 * spec.rows, spec.cols});
    }
    Matrix matrix = whole(place, module, row_order(place.name->change, tensor.rows));
    if (place.name->change == Change::yes_and_no) return difference_of_halves(std::move(matrix));
    static_cast<MatrixView&>(matrix) = slice_rows(matrix, place.name->from_end * spec.rows, spec.rows);
    return matrix;
  }

  Matrix joined_latent(const Place& keys, const std::string& module, const MatrixSpec& spec) {
    const Place values = partner_of(keys);
    const Tensor &k = *keys.tensor, &v = *values.tensor;
    if (k.rows != spec.cols || v.cols != spec.cols || k.count != v.count ||
        (int64_t{k.cols} + v.rows) * k.count != spec.rows) {
      wrong_shape(keys, {spec.rows, spec.cols});
    }
    return joined_by_head(whole(keys, module), whole(values, module), k.count);
  }

  std::vector<float> interleaved(const Place& even, const TensorShape& shape, int64_t size) {
    std::vector<float> values(size);
    int64_t first = 0;
    for (const Place& half : {even, partner_of(even)}) {
      if (2 * half.tensor->elements() != size) wrong_shape(half, shape);
      const std::vector<float> stored = take_floats(half.stem, *half.tensor, size / 2);
      for (int64_t i = 0; i < size / 2; ++i) values[2 * i + first] = stored[i];
      ++first;
    }
    return values;
  }

  // All of a tensor, of whose values the caller uses `used`.
  std::vector<float> take_floats(const std::string& name, const Tensor& tensor, int64_t used) {
    elements_read_[name] += used;
    return finite_values(tensor, file_, name);
  }

  Matrix scaled(Matrix matrix, const Place& place, const MatrixSpec& spec) {
    if (spec.use == MatrixUse::router) return matrix;  // Gemma 4's has a scale for its input under the same name
    matrix.scale = matrix_scale(place, ".scale").value_or(1);
    const std::optional<float> input_scale = matrix_scale(place, ".input_scale");
    if (matrix.format == WeightFormat::fp8 && input_scale > 0) {
      matrix.input_rounding = InputRounding::fp8_static;
      matrix.input_scale = *input_scale;
    }
    return matrix;
  }

  // NVFP4 and FP8 have one for the tensor or for each expert.
  std::optional<float> matrix_scale(const Place& place, const std::string& suffix) {
    const std::string name = place.stem + suffix;
    const Tensor* scales = metadata_.tensor(name);
    if (scales == nullptr) return std::nullopt;
    if (scales->format != WeightFormat::f32 || (scales->elements() != 1 && scales->elements() != place.tensor->count)) {
      file_->refuse(name, "must hold one F32 for each matrix");
    }
    elements_read_[name] = scales->elements();
    const float value = load_float(DType::f32, scales->data, scales->elements() == 1 ? 0 : place.index.value_or(0));
    if (!std::isfinite(value)) file_->refuse(name, "is not finite, so the file is damaged; download it again");
    return value;
  }

  std::shared_ptr<const File> file_;
  Metadata metadata_;
  const Architecture& architecture_;
  int layers_;
  std::map<std::string, int64_t, std::less<>> elements_read_;
  std::set<std::string, std::less<>> skipped_;  // stems
  std::set<int> skipped_layers_;
};

}  // namespace

std::unique_ptr<Checkpoint> checkpoint(std::shared_ptr<const File> file) {
  return std::make_unique<GgufCheckpoint>(std::move(file));
}

}  // namespace sluice::gguf
