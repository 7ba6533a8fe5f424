#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/renamed.h"
#include "checkpoint/weights.h"
#include "runtime/program.h"

namespace sluice::models {

struct Family {
  std::vector<std::string> architectures;  // as config.json names them
  std::function<Program(const Weights& root, const Config& config)> record;
  std::vector<Rename> renames;
  void (*add_mtp)(Program& program, const Weights& mtp, const Config& text) = nullptr;  // if it may have such a layer
};

// To add some, write NAME.cpp in this folder and define `Families NAME()` there. The build lists it.
using Families = std::vector<Family>;

std::vector<Families> families();

}  // namespace sluice::models
