#include "backends/cpu/experts.h"

#include <algorithm>
#include <numeric>

namespace sluice::cpu {

Experts::Experts(const op::Moe& moe, int most_rows, const Pack& pack)
    : moe_(moe), hidden_(moe.experts.front().down.rows), routed_width_(moe.experts.front().up.rows) {
  const auto add = [&](const op::Moe::Expert& expert) {
    const PackedMatrix* first = pack(moe.gated ? expert.gate : expert.up, nullptr);
    experts_.push_back({.expanding = first,
                        .up = moe.gated ? pack(expert.up, first) : nullptr,
                        .contracting = pack(expert.down, nullptr),
                        .bias = data_or_none(moe.gated ? expert.gate_bias : expert.up_bias),
                        .up_bias = data_or_none(expert.up_bias),
                        .down_bias = data_or_none(expert.down_bias)});
  };
  std::ranges::for_each(moe.experts, add);
  if (moe.shared) add(*moe.shared);

  const int64_t places = int64_t{most_rows} * choices_per_row();
  take<Choice>(workspace_bytes_, places);
  places_ = take<int>(workspace_bytes_, places);
  starts_ = take<int>(workspace_bytes_, std::ssize(experts_) + 1);
  chosen_ = take<int>(workspace_bytes_, std::ssize(experts_) + 1);
  rows_ = take<int>(workspace_bytes_, places);
  activations_ = take<float>(workspace_bytes_, most_rows * activation_width());
  results_ = take<float>(workspace_bytes_, most_rows * result_width());
}

// A counting sort, which fills each expert's places from its last, and so leaves `starts` at its first.
void Experts::sort(const Work& work, Lookahead::Products expected) const {
  const std::span<const Choice> all(choices(work), int64_t{work.rows} * choices_per_row());
  const std::span<int> starts(starts_.in(work.memory), experts_.size() + 1);
  std::ranges::fill(starts, 0);
  int* listed = chosen_.in(work.memory) + 1;
  int count = 0;
  for (const Choice& choice : all) {
    if (choice.expert >= 0 && starts[choice.expert]++ == 0) listed[count++] = choice.expert;
  }
  *chosen_.in(work.memory) = count;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = static_cast<int>(all.size()) - 1; i >= 0; --i) {
    if (all[i].expert < 0) continue;
    const int place = places_.in(work.memory)[i] = --starts[all[i].expert];
    rows_.in(work.memory)[place] = i / choices_per_row();
  }

  // An expert that was expected keeps its turn, and so goes to the threads that have begun to fetch it.
  for (int turn = 0; turn < count && count == std::ssize(expected); ++turn) {
    int* found = std::find_if(listed, listed + count, [&](int i) { return experts_[i].expanding == expected[turn]; });
    if (found != listed + count) std::swap(*found, listed[turn]);
  }
}

void Experts::list_products(const Work& work, Part part, std::vector<const PackedMatrix*>& products) const {
  products.clear();
  for (const int i : chosen(work))
    products.push_back(part == Part::expanding ? experts_[i].expanding : experts_[i].contracting);
}

// Only the last expert can have another width.
template <typename Body>
void Experts::for_each_chosen(const Work& work, const Body& body) const {
  const int* starts = starts_.in(work.memory);
  for (const int i : chosen(work)) {
    body(experts_[i], starts[i], starts[i + 1] - starts[i], activations_.in(work.memory) + starts[i] * routed_width_);
  }
}

void Experts::expand(const Work& work, Gemm& gemm, const float* x, const op::RmsNorm* norm) const {
  for_each_chosen(work, [&](const Packed& expert, int64_t first_place, int rows, float* activations) {
    gemm.add({x, rows, norm, rows_.in(work.memory) + first_place}, {.weight = expert.expanding,
                                                                    .up = expert.up,
                                                                    .y = activations,
                                                                    .stride = expert.expanding->rows,
                                                                    .activation = moe_.activation,
                                                                    .bias = expert.bias,
                                                                    .up_bias = expert.up_bias});
  });
  gemm.run();
}

void Experts::contract(const Work& work, Gemm& gemm) const {
  for_each_chosen(work, [&](const Packed& expert, int64_t first_place, int rows, const float* activations) {
    gemm.add({activations, rows}, {.weight = expert.contracting,
                                   .y = results_.in(work.memory) + first_place * hidden_,
                                   .stride = hidden_,
                                   .bias = expert.down_bias});
  });
  gemm.run();
}

void Experts::combine(const Work& work, const Kernels& kernels, Team& team, const float* residual, float* y) const {
  // Other cores hold the results, and one alone would take long to fetch a row's.
  const int threads_per_row = ceil_div(team.pool().threads(), std::max(work.rows, 1));
  const int width = round_up(ceil_div(hidden_, threads_per_row), kGroupRows);
  const int parts = ceil_div(hidden_, width);
  team.run(work.rows * parts, [&](int task, std::byte* /*scratch*/) {
    const int64_t row = task / parts;
    const int first = task % parts * width;
    const int count = std::min(width, hidden_ - first);
    float* sum = y + row * hidden_ + first;
    if (residual != nullptr) {
      std::copy_n(residual + row * hidden_ + first, count, sum);
    } else {
      std::fill_n(sum, count, 0.0F);
    }
    for (int64_t i = row * choices_per_row(); i < (row + 1) * choices_per_row(); ++i) {
      if (choices(work)[i].expert < 0) continue;
      const int64_t place = places_.in(work.memory)[i];
      kernels.add_scaled(results_.in(work.memory) + place * hidden_ + first, choices(work)[i].weight, count, sum);
    }
  });
}

}  // namespace sluice::cpu
