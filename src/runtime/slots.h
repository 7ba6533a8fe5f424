#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/backend.h"

namespace sluice {

// What a slot remembers besides its caches, for back ends that sample on the host.
class Slot {
 public:
  void admit(const Step::Admission& admission);
  void assign(const Step::PageAssignment& assignment) { enter(pages_, assignment); }
  void assign_window(const Step::PageAssignment& assignment) { enter(window_pages_, assignment); }

  const SamplingParams& sampling() const { return sampling_; }
  std::span<const int> pages() const { return pages_; }  // -1 where none was assigned
  std::span<const int> window_pages() const { return window_pages_; }
  int length() const { return length_; }
  bool stops_at(Token token) const { return std::ranges::count(stops_, token) > 0; }
  Token resolve(Token token) const { return token == kLastSampled ? last_sampled_ : token; }

  // Applies the biases and the penalties for a sample that will take `position`, and follows `drafts`.
  void adjust(std::span<float> logits, int position, std::span<const Token> drafts) const;

  void advance(int rows) { length_ += rows; }
  void record_sample(Token token);

 private:
  struct Seen {
    Token token = 0;
    bool in_prompt = false;
    int times_output = 0;
  };

  static void enter(std::vector<int>& table, const Step::PageAssignment& assignment);
  Seen& seen(Token token);

  SamplingParams sampling_;
  std::vector<LogitBias> biases_;
  std::vector<Seen> seen_;  // sorted by token
  std::vector<int> pages_, window_pages_;
  std::vector<Token> stops_;
  int length_ = 0;
  Token last_sampled_ = kLastSampled;
};

}  // namespace sluice
