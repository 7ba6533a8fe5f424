#pragma once

#include <functional>

#include "backends/cpu/gemm.h"

namespace sluice::cpu {

// The experts of an op::Moe, run for rows that have chosen among them.
// Fill in `choices`, then call `sort`, `expand`, `contract` and `combine`.
class Experts {
 public:
  struct Choice {
    int expert = 0;  // index into op::Moe::experts, after which comes the shared one; a negative one adds nothing
    float weight = 0;
  };

  enum class Part { expanding, contracting };

  // The rows of one step, and workspace_bytes() of memory.
  struct Work {
    int rows = 0;
    std::byte* memory = nullptr;
  };

  using Pack = std::function<const PackedMatrix*(const Matrix&, const PackedMatrix* gate)>;  // as Weights::add

  Experts(const op::Moe& moe, int most_rows, const Pack& pack);

  int choices_per_row() const { return moe_.top_k + (moe_.shared ? 1 : 0); }
  int64_t workspace_bytes() const { return workspace_bytes_; }

  // Floats for each row.
  int64_t activation_width() const { return moe_.top_k * routed_width_ + (moe_.shared ? moe_.shared->up.rows : 0); }
  int64_t result_width() const { return int64_t{choices_per_row()} * hidden_; }

  // [rows, choices_per_row()]. A row's experts are distinct.
  static Choice* choices(const Work& work) { return reinterpret_cast<Choice*>(work.memory); }

  void sort(const Work& work, Lookahead::Products expected) const;
  void expand(const Work& work, Gemm& gemm, const float* x, const op::RmsNorm* norm) const;
  void contract(const Work& work, Gemm& gemm) const;
  void combine(const Work& work, const Kernels& kernels, Team& team, const float* residual, float* y) const;

  // In the order in which they will run, once the choices are sorted.
  void list_products(const Work& work, Part part, std::vector<const PackedMatrix*>& products) const;

 private:
  struct Packed {
    const PackedMatrix *expanding, *up, *contracting;
    const float *bias, *up_bias, *down_bias;
  };

  std::span<int> chosen(const Work& work) const {
    return {chosen_.in(work.memory) + 1, static_cast<size_t>(*chosen_.in(work.memory))};
  }

  // Places count the choices in order of their experts.
  template <typename Body>
  void for_each_chosen(const Work& work, const Body& body) const;

  const op::Moe& moe_;
  int hidden_;
  int64_t routed_width_;
  std::vector<Packed> experts_;
  int64_t workspace_bytes_ = 0;
  Local<int> places_;  // of each choice
  Local<int> starts_;  // the first place of each expert
  Local<int> chosen_;  // how many experts have places, then those experts in the order in which they run
  Local<int> rows_;    // of each place
  Local<float> activations_, results_;
};

}  // namespace sluice::cpu
