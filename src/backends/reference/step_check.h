#pragma once

#include <map>
#include <vector>

#include "runtime/backend.h"

namespace sluice::reference {

// Holds steps to the rules of runtime/step.h, which tuned back ends take on trust.
class StepCheck {
 public:
  StepCheck(const Capacity& capacity, int vocab_size, bool recurrent)
      : capacity_(capacity), vocab_size_(vocab_size), recurrent_(recurrent), slots_(capacity.slots) {}

  // Fails, naming the rule, unless `step` may follow those checked before.
  void operator()(const Step& step);

 private:
  struct SlotState {
    bool admitted = false;
    bool sampled = false;
    int length = 0;
    std::map<int, int> pages;
  };

  SlotState& slot(int index);
  bool is_token(Token token) const { return token >= 0 && token < vocab_size_; }
  void check_page(int page) const;
  void admit(const Step::Admission& admission);
  void advance(const Step& step);
  void read_out(const Step& step);

  Capacity capacity_;
  int vocab_size_;
  bool recurrent_;
  std::vector<SlotState> slots_;
};

}  // namespace sluice::reference
