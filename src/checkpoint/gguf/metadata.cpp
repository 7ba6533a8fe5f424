#include "checkpoint/gguf/metadata.h"

#include "base/format.h"
#include "checkpoint/config.h"

namespace sluice::gguf {

int Metadata::layers() const {
  const int count = integer("block_count") - integer("nextn_predict_layers", 0);
  if (count < 1 || count > Config::kMaxCount) {
    refuse("block_count", sluice::format("must leave the model 1 to {} layers", Config::kMaxCount));
  }
  return count;
}

std::vector<int> Metadata::per_layer(std::string_view name) const {
  std::vector<int> values =
      file_.is_array(key(name)) ? file_.integers(key(name)) : std::vector(layers(), integer(name));
  if (std::ssize(values) < layers()) refuse(name, "must have an entry for each layer");
  values.resize(layers());
  return values;
}

const Tensor* Metadata::tensor(std::string_view name) const {
  const auto found = file_.tensors().find(name);
  return found == file_.tensors().end() ? nullptr : &found->second;
}

const Tensor* Metadata::tensor(int layer, std::string_view name) const {
  return tensor(sluice::format("blk.{}.{}", layer, name));
}

const Tensor* Metadata::in_any_layer(std::string_view name) const {
  for (int layer = 0, count = layers(); layer < count; ++layer) {
    if (const Tensor* found = tensor(layer, name)) return found;
  }
  return nullptr;
}

}  // namespace sluice::gguf
