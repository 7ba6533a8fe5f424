#pragma once

#include <map>
#include <set>
#include <vector>

#include "runtime/backend.h"

namespace sluice::reference {

// Holds steps to the rules of runtime/step.h, which tuned back ends take on trust.
class StepCheck {
 public:
  StepCheck(const Capacity& capacity, int vocab_size, bool recurrent, int most_drafted = kMaxDrafts);
  StepCheck(const Capacity& capacity, const Program& program);

  // Fails, naming the rule, unless `step` may follow those checked before.
  void operator()(const Step& step);

  // Takes back rows of the last step.
  void reject(int slot, int rows) { slots_[slot].length -= rows; }

 private:
  struct SlotState {
    bool admitted = false;
    bool sampled = false;
    int length = 0;
    int doubt = 0;  // the drafts of its last step, whose fate the host may not know
    std::map<int, int> pages, window_pages;
  };

  SlotState& slot(int index);
  bool is_token(Token token) const { return token >= 0 && token < vocab_size_; }
  void check_page(int page) const;
  void copy(const Step& step);
  void check_drafts(const Step::Sequence& sequence) const;
  void admit(const Step::Admission& admission);
  void advance(const Step& step);
  void check_window_pages(const Step& step);
  void check_annotations(const Step& step) const;
  void read_out(const Step& step);

  Capacity capacity_;
  int vocab_size_;
  bool recurrent_;
  int most_drafted_;
  bool paged_, causal_ = true, takes_features_ = false, pools_ = false;
  int window_ = 0, token_types_ = 0;
  int64_t conditions_ = 0;
  std::vector<SlotState> slots_;  // those in host memory too
  std::set<int> spilled_pages_;
};

}  // namespace sluice::reference
