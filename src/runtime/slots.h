#pragma once

#include <span>
#include <vector>

#include "runtime/backend.h"

namespace sluice {

// What a slot remembers besides its caches, for back ends that sample on the host.
class Slot {
 public:
  void admit(const Step::Admission& admission);
  void assign(const Step::PageAssignment& assignment);

  const SamplingParams& sampling() const { return sampling_; }
  std::span<const int> pages() const { return pages_; }  // -1 where none was assigned
  Token resolve(Token token) const { return token == kLastSampled ? last_sampled_ : token; }

  // Applies the biases and the penalties for a sample that will take `position`.
  void adjust(std::span<float> logits, int position) const;

  void record_sample(Token token);

 private:
  struct Seen {
    Token token = 0;
    bool in_prompt = false;
    int times_output = 0;
  };

  Seen& seen(Token token);

  SamplingParams sampling_;
  std::vector<LogitBias> biases_;
  std::vector<Seen> seen_;  // sorted by token
  std::vector<int> pages_;
  Token last_sampled_ = kLastSampled;
};

// Carries out a step's admissions and page assignments.
void update_slots(std::span<Slot> slots, const Step& step);

}  // namespace sluice
