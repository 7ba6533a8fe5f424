#include "ranks/stages.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "runtime/traffic.h"

namespace sluice::ranks {
namespace {

constexpr int kEveryStage = -1;

// Such as "layers.3", or nothing.
std::string_view layer_of(const Op& op) {
  constexpr std::string_view kPrefix = "layers.";
  const std::string_view label = op.label;
  return label.starts_with(kPrefix) ? label.substr(0, label.find('.', kPrefix.size())) : "";
}

// The stage of each op.
std::vector<int> deal_layers(const std::vector<Op>& ops, int stages) {
  std::vector<int> places(ops.size(), kEveryStage);
  std::string_view current;
  int layers = 0;
  size_t end = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (const std::string_view layer = layer_of(ops[i]); !layer.empty()) {
      if (std::exchange(current, layer) != layer) ++layers;
      end = i + 1;
    }
    places[i] = layers - 1;
  }
  if (stages > layers) fail("--pipeline-parallel-size {} is more than the model's {} layers", stages, layers);
  for (size_t i = 0; i < ops.size(); ++i) {
    places[i] = places[i] < 0 || i >= end ? kEveryStage : places[i] * stages / layers;
  }
  return places;
}

// For each stage, the values that it writes and another reads.
std::map<int, std::vector<Value>> exports_of(const Program& program, const std::vector<int>& places) {
  std::map<int, int> writers;
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] == kEveryStage) continue;
    for (const Value value : outputs_of(program.ops[i])) writers[value.id] = places[i];
  }
  std::map<int, std::vector<Value>> exports;
  const std::vector<const Op*> ops = all_ops(program);
  for (size_t i = 0; i < ops.size(); ++i) {
    for (const Value value : inputs_of(*ops[i])) {
      const auto writer = writers.find(value.id);
      if (writer == writers.end() || (i < places.size() && places[i] == writer->second)) continue;
      exports[writer->second].push_back(value);
      writers.erase(writer);
    }
  }
  return exports;
}

}  // namespace

void keep_stage(Program& program, const std::shared_ptr<Group>& stages) {
  const std::vector<int> places = deal_layers(program.ops, stages->size);
  std::map<int, std::vector<Value>> exports = exports_of(program, places);
  std::vector<Op> whole = std::exchange(program.ops, {});
  std::vector<int> moved_to(whole.size());
  for (size_t i = 0; i < whole.size(); ++i) {
    const int stage = places[i];
    auto* attention = std::get_if<op::Attention>(&whole[i].kind);
    if (attention != nullptr && attention->cache_of) {
      if (places[*attention->cache_of] != stage) {
        fail("--pipeline-parallel-size {} is not supported for this model: {} would use a cache of another stage",
             stages->size, whole[i].label);
      }
      attention->cache_of = moved_to[*attention->cache_of];
    }
    moved_to[i] = static_cast<int>(program.ops.size());
    if (stage == kEveryStage || stage == stages->rank) program.ops.push_back(std::move(whole[i]));
    if (stage == kEveryStage || places[i + 1] == stage) continue;
    for (const Value value : exports[stage]) {
      op::Collective broadcast{.group = stages, .root = stage};
      (stage == stages->rank ? broadcast.input : broadcast.output) = value;
      program.ops.push_back({"stage", std::move(broadcast)});
    }
  }
}

}  // namespace sluice::ranks
