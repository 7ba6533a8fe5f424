#include "runtime/whole_sequence.h"

#include <memory>

namespace sluice {

Capacity one_sequence(int rows) {
  return {.slots = 1, .pages = ceil_div(rows, kPageTokens), .context = rows, .rows = rows};
}

Step whole_step(int rows) {
  Step step{.admissions = {{}},
            .sequences = {{.rows = rows}},
            .tokens = std::vector<Token>(rows),
            .pools = {{.rows = rows, .each = true}}};
  for (int page = 0; page < ceil_div(rows, kPageTokens); ++page) step.pages.push_back({.index = page, .page = page});
  return step;
}

Step whole_step(std::vector<float> features, int feature_width) {
  const int rows = static_cast<int>(features.size() / feature_width);
  const auto owner = std::make_shared<std::vector<float>>(std::move(features));
  Step step = whole_step(rows);
  step.features.push_back({.rows = rows, .values = {owner, owner->data()}});
  return step;
}

std::vector<float> run_whole(Executor& executor, const Step& step, const std::function<void()>& between) {
  if (between) {
    executor.submit_in_parts(step);
    while (executor.run_part()) between();
  } else {
    executor.submit(step);
  }
  executor.collect();
  return executor.take_vectors();
}

}  // namespace sluice
