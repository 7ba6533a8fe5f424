#pragma once

#include "ops/harness/script.h"

// Stories, and random schedules of drafts for them.
namespace sluice::test {

// Biases force random samples on any program, in any precision. They lie in [low, high), and neighbours differ.
Story dictated(Random& random, int prompt_size, int samples, Token low, Token high);

// The samples are those of the reference back end, decoding one token at a time.
Story decoded(const Program& program, Story story, int samples);

struct Drafting {
  int steps = 0;
  int most = 3;
  bool fixed = false;     // every sequence has the most, as in a steady stream
  bool drafter = false;   // the program's makes some
  bool foresees = false;  // and is always right; otherwise it is never
  bool forks = false;     // sequences are copied into the last two slots, directly and through host memory

  int samples() const { return (steps + 1) * (most + 1) + 1; }  // that a story needs
};

// Reads the prompts in chunks, so that some sequences decode while others have not begun to.
void tell(Script& script, const std::vector<Story>& stories, const Drafting& drafting);

}  // namespace sluice::test
