#pragma once

#include <vector>

#include "runtime/ops.h"
#include "tensor/precision.h"

namespace sluice {

struct ValueInfo {
  int width = 0;
  Role role = Role::activation;
  bool kept = false;  // never overwritten within a step, so that Executor::read can return it
};

// A model, recorded once: a flat list of ops in which every value is written by exactly one. It starts with an Embed
// and, if it produces tokens, ends with a Head.
struct Program {
  std::vector<ValueInfo> values;
  std::vector<Op> ops;

  Value add_value(int width, Role role) {
    values.push_back({width, role});
    return {static_cast<int>(values.size()) - 1};
  }

  const ValueInfo& info(Value value) const { return values[value.id]; }
  int vocab_size() const { return std::get<op::Embed>(ops.front().kind).table.rows; }
};

}  // namespace sluice
