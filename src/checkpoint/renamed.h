#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sluice {

// Where a name has `usual` in it, a family's checkpoints have `stored`.
struct Rename {
  std::string_view usual, stored;
};

// Lets blocks read `checkpoint` by their usual names. Each rename applies to the result of the one before.
std::unique_ptr<Checkpoint> renamed(std::unique_ptr<Checkpoint> checkpoint, std::vector<Rename> renames);

}  // namespace sluice
