#pragma once

#include <string>
#include <vector>

#include "checkpoint/weights.h"
#include "runtime/program.h"

namespace sluice::models {

// To add a family, write NAME.cpp in this folder and define `Family NAME()` there. The build lists it.
struct Family {
  std::vector<std::string> architectures;  // as config.json names them
  Program (*record)(const Weights& root, const Config& config) = nullptr;
  void (*add_mtp)(Program& program, const Weights& mtp,
                  const Config& text) = nullptr;  // if its checkpoints may have one
};

std::vector<Family> families();

}  // namespace sluice::models
