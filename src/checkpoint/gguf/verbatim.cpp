#include <map>
#include <numeric>

#include "base/error.h"
#include "checkpoint/gguf/rows.h"
#include "checkpoint/gguf/translation.h"

namespace sluice::gguf {
namespace {

class VerbatimCheckpoint final : public Checkpoint {
 public:
  explicit VerbatimCheckpoint(std::shared_ptr<const File> file) : file_(std::move(file)), unread_(file_->tensors()) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    Tensor tensor = take(module + ".weight", {spec.rows, spec.cols});
    // A convolution's kernel has more dimensions.
    if (tensor.cols != spec.cols && tensor.block().cols > 1) wrong_shape(module, tensor, {spec.rows, spec.cols});
    tensor.cols = spec.cols;
    return matrix_of({.tensor = tensor, .rows = spec.rows}, file_, module);
  }

  std::vector<float> vector(const std::string& name, const VectorSpec& spec) override {
    return finite_values(take(name, spec.shape), file_, name);
  }

  bool has_matrix(const std::string& module) const override { return unread_.contains(module + ".weight"); }

  void skip(const std::string& name) override {
    unread_.erase(name);
    unread_.erase(unread_.lower_bound(name + '.'), unread_.lower_bound(name + '/'));  // '/' follows '.'
  }

  void finish() const override {
    if (!unread_.empty()) file_->refuse(unread_.begin()->first, "is a tensor that no part of the model uses");
  }

 private:
  Tensor take(const std::string& name, const TensorShape& shape) {
    const auto entry = unread_.extract(name);
    if (entry.empty()) file_->refuse(name, "is missing");
    const Tensor& tensor = entry.mapped();
    const int64_t elements = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    if (tensor.elements() != elements) wrong_shape(name, tensor, shape);
    return tensor;
  }

  [[noreturn]] void wrong_shape(const std::string& name, const Tensor& tensor, const TensorShape& implied) const {
    file_->refuse(name, sluice::format("has shape {}, but the config implies {}",
                                       to_text({int64_t{tensor.rows} * tensor.count, tensor.cols}), to_text(implied)));
  }

  std::shared_ptr<const File> file_;
  std::map<std::string_view, Tensor> unread_;
};

}  // namespace

std::unique_ptr<Checkpoint> verbatim_checkpoint(std::shared_ptr<const File> file) {
  return std::make_unique<VerbatimCheckpoint>(std::move(file));
}

}  // namespace sluice::gguf
