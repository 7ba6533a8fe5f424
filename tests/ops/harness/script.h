#pragma once

#include <map>
#include <memory>
#include <vector>

#include "ops/harness/builder.h"
#include "runtime/backend.h"

namespace sluice::test {

// A sequence whose samples are known in advance, so that a script can say which drafts will be accepted.
struct Story {
  Step::Admission admission;
  std::vector<Token> text;  // the prompt, then the samples
  int prompt_size = 0;
  bool masked = false;

  // Allows the text's token, if it goes that far, and a random half of the others.
  std::vector<uint32_t> mask(int position, int vocab_size) const;
};

// Writes valid steps as a scheduler would, on random tokens and scattered pages. It takes back window pages as early as
// it may, and adds random features, shifts or coordinates, types, conditions and pools if the program has a use for
// them.
class Script {
 public:
  struct Chunk {
    int slot = 0;
    int rows = 1;  // without the drafts, which only a story can have
    int drafts = 0;
    int guessed = 0;  // how many drafts the guess reaches
    int right = 0;    // how many are the story's tokens; a guess that goes further is wrong in the next alone
    int drafted = 0;
    bool astray = false;  // the guess misses the first row's token
  };

  // What goes with a step.
  struct Notes {
    std::vector<uint32_t> masks;
    std::vector<Token> samples;  // of each readout, in a step of stories
  };

  // Tokens are drawn from `tokens`, or from the whole vocabulary.
  explicit Script(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}
  explicit Script(const Program& program);

  // Starts a new sequence in a slot, whose old pages are the next to be given out. A slot's first use needs no call.
  void admit(const Step::Admission& admission);

  void admit(int slot, const Story& story);  // its rows from the prompt's last on are sampled unasked

  // Before the next step, gives `to` the state of `from`, its full pages and a copy of the page that it is filling.
  // `to` is then a snapshot, until a step names it and it continues as a sequence of its own.
  void snapshot(int from, int to);

  // The same by way of host memory, pages and all. No slot may be used for the first time afterwards.
  void spill(int from, int to);

  int length(int slot) const { return slots_.at(slot).length; }

  Step& step(std::vector<Chunk> chunks);

  // `count` steps in which every slot that is running brings one row.
  void decode(int count);

  // For ops without state: each count of rows as one prompt and, unless it is large, as that many sequences.
  void sweep(const std::vector<int>& row_counts);

  // Samples every sequence of the last step. One that brings a single row after a sample reads kLastSampled.
  void sample(int top_logprobs = kNoLogprobs);

  const std::vector<Step>& steps() const { return steps_; }
  const Notes& notes(size_t step) const { return notes_[step]; }
  Capacity capacity() const;

 private:
  struct SlotState {
    int length = 0;
    std::vector<int> pages;
    bool sampled = false;
    bool running = true;
    std::shared_ptr<const Story> story;
    int rejected = 0;                 // drafts of the last step, which the host would not know of yet
    std::map<int, int> window_pages;  // by index
  };

  struct Uses {
    int window = 0, feature_width = 0, token_types = 0, conditions = 0;
    bool only_features = false, shifts = false, pools = false;
  };

  void vacate(int slot);
  int take_page();
  SlotState& fork(int from, int to);
  int take_window_page();
  void slide(int slot, int first, int end);
  void annotate(Step& step);
  void resume(int slot);
  void tell(const Chunk& chunk, Notes& notes);

  std::vector<Token> tokens_;
  Uses uses_;
  Random random_{2};
  std::map<int, SlotState> slots_;
  Step next_;  // its copies and admissions so far
  std::vector<int> free_pages_, free_window_pages_;
  int pages_taken_ = 0;
  int window_pages_taken_ = 0;
  int spills_ = 0;
  int spilled_pages_ = 0;
  std::vector<Step> steps_;
  std::vector<Notes> notes_;
};

// Both sides of every size at which a back end is likely to change kernels or tiles.
inline std::vector<int> all_row_counts() {
  return {1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 33, 64, 65, 130, 300, 1100};
}
inline std::vector<int> few_row_counts() { return {1, 3, 8, 16, 33, 64, 130, 1100}; }

}  // namespace sluice::test
