#include "checkpoint/renamed.h"

namespace sluice {
namespace {

class Renamed final : public Checkpoint {
 public:
  Renamed(std::unique_ptr<Checkpoint> inner, std::vector<Rename> renames)
      : inner_(std::move(inner)), renames_(std::move(renames)) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    return inner_->matrix(stored(module), spec);
  }

  std::vector<float> vector(const std::string& tensor, const VectorSpec& spec) override {
    return inner_->vector(stored(tensor), spec);
  }

  std::optional<Matrix> stack(const std::string& tensor, int count, const MatrixSpec& each) override {
    return inner_->stack(stored(tensor), count, each);
  }

  bool has_matrix(const std::string& module) const override { return inner_->has_matrix(stored(module)); }
  std::optional<float> scale(const std::string& tensor) override { return inner_->scale(stored(tensor)); }
  void skip(const std::string& name) override { inner_->skip(stored(name)); }
  void finish() const override { inner_->finish(); }

 private:
  std::string stored(std::string name) const {
    for (const Rename& rename : renames_) {
      const size_t at = name.find(rename.usual);
      if (at != std::string::npos) name.replace(at, rename.usual.size(), rename.stored);
    }
    return name;
  }

  std::unique_ptr<Checkpoint> inner_;
  std::vector<Rename> renames_;
};

}  // namespace

std::unique_ptr<Checkpoint> renamed(std::unique_ptr<Checkpoint> checkpoint, std::vector<Rename> renames) {
  return std::make_unique<Renamed>(std::move(checkpoint), std::move(renames));
}

}  // namespace sluice
