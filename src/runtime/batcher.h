#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/slots.h"

namespace sluice {

// The rows that a list of ops runs on, with their true tokens and positions.
struct Batch {
  static constexpr int kNone = -1;

  struct Row {
    Token token = 0;
    int slot = 0;
    int position = 0;
    int type = 0;
    std::array<double, 3> shift{};  // from Step::shifts or Step::coordinates
    const float* features = nullptr;
    const float* conditions = nullptr;
  };

  struct Sequence {
    int slot = 0;
    int position = 0;
    int first_row = 0;
    int rows = 0;
    int drafts = 0;  // its last rows, which may be taken back
    int kept = 0;    // how many rows stand, once the samples are known
  };

  struct Readout {
    int row = 0;
    int position = 0;  // that a sample would take
    Token token = kSample;
    int top_logprobs = kNoLogprobs;
    int drafts = 0;  // of its sequence, up to and with this row
    int mask = kNone;
  };

  struct Pool {
    int first_row = 0;
    int rows = 0;
    bool each = false;
  };

  std::vector<Row> rows;
  std::vector<Sequence> sequences;
  std::vector<Readout> readouts;
  std::vector<Pool> pools;
  std::span<ScoredToken> results;  // for the Head to fill in
  StepShape shape;                 // of a step, not of a pass
  int masks = 0;
  int pass = kNone;  // of the drafter; a sequence has the same rows in each

  bool drafts() const { return pass != kNone; }
};

// A result for each readout, whose `top` has its size.
std::vector<ScoredToken> blank_results(const Step& step);

// Turns steps into batches, chooses their drafts and accepts them, for back ends that run on the host. Once
// its arrays have grown it allocates nothing.
class Batcher {
 public:
  Batcher(const Program& program, const Capacity& capacity) : program_(program), slots_(capacity.slots) {}

  // Carries out the step's admissions and page assignments and makes its batch, for which `run_pass` runs the drafter.
  void begin(const Step& step, std::span<ScoredToken> results, const std::function<void(Batch&)>& run_pass);

  Batch& batch() { return batch_; }
  const Batch& batch() const { return batch_; }
  const Slot& slot(int index) const { return slots_[index]; }
  std::vector<Token> decode_tokens() const;
  void set_masks(std::span<const uint32_t> masks);

  // Readies the logits of a Head, which `logits` begins with, for sampling from the whole vocabulary.
  void adjust(const Batch& batch, const Batch::Readout& readout, std::span<float> logits) const;

  // Once the batch has its results: marks the rejected ones, and moves each slot past the rows that it keeps.
  void accept();

 private:
  struct Drafting {
    Batch::Sequence sequence;
    int drafted = 0;
  };

  void add(const Step::Sequence& sequence, std::span<const Token> tokens);
  void add(const Step::Readout& readout);
  void annotate(const Step& step);
  void draft(int pass, const std::function<void(Batch&)>& run_pass);

  const Program& program_;
  std::vector<Slot> slots_;
  Batch batch_, pass_;
  std::vector<Drafting> drafting_;   // the most drafts first
  std::vector<ScoredToken> drafts_;  // of a pass
  std::vector<uint32_t> masks_;
};

}  // namespace sluice
