#include "backends/cpu/experts.h"

#include <algorithm>
#include <numeric>

namespace sluice::cpu {

Experts::Experts(const op::Moe& moe, int most_rows, const std::function<const PackedMatrix*(const Matrix&)>& pack)
    : moe_(moe), hidden_(moe.experts.front().down.rows), routed_width_(moe.experts.front().up.rows) {
  const auto add = [&](const op::Moe::Expert& expert) {
    experts_.push_back({&expert, moe.gated ? pack(expert.gate) : nullptr, pack(expert.up), pack(expert.down)});
  };
  std::ranges::for_each(moe.experts, add);
  if (moe.shared) add(*moe.shared);

  const int64_t places = int64_t{most_rows} * choices_per_row();
  take<Choice>(workspace_bytes_, places);
  places_ = take<int>(workspace_bytes_, places);
  starts_ = take<int>(workspace_bytes_, std::ssize(experts_) + 1);
  rows_ = take<int>(workspace_bytes_, places);
  activations_ = take<float>(workspace_bytes_, most_rows * activation_width());
  results_ = take<float>(workspace_bytes_, most_rows * result_width());
}

// A counting sort, which fills each expert's places from its last, and so leaves `starts` at its first.
void Experts::sort(const Work& work) const {
  const std::span<const Choice> all(choices(work), int64_t{work.rows} * choices_per_row());
  const std::span<int> starts(starts_.in(work.memory), experts_.size() + 1);
  std::ranges::fill(starts, 0);
  for (const Choice& choice : all) {
    if (choice.expert >= 0) ++starts[choice.expert];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = static_cast<int>(all.size()) - 1; i >= 0; --i) {
    if (all[i].expert < 0) continue;
    const int place = places_.in(work.memory)[i] = --starts[all[i].expert];
    rows_.in(work.memory)[place] = i / choices_per_row();
  }
}

// Only the last expert can have another width.
template <typename Body>
void Experts::for_each_chosen(const Work& work, const Body& body) const {
  const int* starts = starts_.in(work.memory);
  for (size_t i = 0; i < experts_.size(); ++i) {
    if (starts[i] == starts[i + 1]) continue;
    body(experts_[i], starts[i], starts[i + 1] - starts[i], activations_.in(work.memory) + starts[i] * routed_width_);
  }
}

void Experts::expand(const Work& work, Gemm& gemm, const float* x, const op::RmsNorm* norm) const {
  for_each_chosen(work, [&](const Packed& expert, int64_t first_place, int rows, float* activations) {
    gemm.add({x, rows, norm, rows_.in(work.memory) + first_place},
             {.weight = moe_.gated ? expert.gate : expert.up,
              .up = moe_.gated ? expert.up : nullptr,
              .y = activations,
              .stride = expert.up->rows(),
              .activation = moe_.activation,
              .bias = data_or_none(moe_.gated ? expert.source->gate_bias : expert.source->up_bias),
              .up_bias = data_or_none(expert.source->up_bias)});
  });
  gemm.run();
}

void Experts::contract(const Work& work, Gemm& gemm) const {
  for_each_chosen(work, [&](const Packed& expert, int64_t first_place, int rows, const float* activations) {
    gemm.add({activations, rows}, {.weight = expert.down,
                                   .y = results_.in(work.memory) + first_place * hidden_,
                                   .stride = hidden_,
                                   .bias = data_or_none(expert.source->down_bias)});
  });
  gemm.run();
}

void Experts::combine(const Work& work, const Kernels& kernels, Team& team, const float* residual, float* y) const {
  team.run(work.rows, [&](int64_t row, std::byte* /*scratch*/) {
    float* sum = y + row * hidden_;
    if (residual != nullptr) {
      std::copy_n(residual + row * hidden_, hidden_, sum);
    } else {
      std::fill_n(sum, hidden_, 0.0F);
    }
    for (int64_t i = row * choices_per_row(); i < (row + 1) * choices_per_row(); ++i) {
      if (choices(work)[i].expert < 0) continue;
      const int64_t place = places_.in(work.memory)[i];
      kernels.add_scaled(results_.in(work.memory) + place * hidden_, choices(work)[i].weight, hidden_, sum);
    }
  });
}

}  // namespace sluice::cpu
