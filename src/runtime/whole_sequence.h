#pragma once

#include <functional>
#include <vector>

#include "runtime/backend.h"

// Runs a program that ends with a Pool on one sequence, which comes whole in one step, without an engine.
namespace sluice {

Capacity one_sequence(int rows);

// Its tokens are 0, and it asks for the vector of each row.
Step whole_step(int rows);

// The same for rows that consist of these features.
Step whole_step(std::vector<float> features, int feature_width);

// Waits for the vectors. `between` is called after each launch. If it throws, the executor can only be destroyed.
std::vector<float> run_whole(Executor& executor, const Step& step, const std::function<void()>& between = {});

}  // namespace sluice
