#pragma once

#include <cstdint>
#include <functional>

#include "ranks/part.h"
#include "ranks/world.h"
#include "runtime/backend.h"

// Rank 0 has the engines. Each call that one makes of its executor goes to every rank of its replica as an order, and
// the first of those answers.
namespace sluice::ranks {

// An order starts with one of these. The comments list what follows it, then the answer.
enum class Order : uint8_t {
  load,          // Precision, Capacity, the program's fingerprint; nothing, but from every rank
  submit,        // Step
  await_drafts,  // ; tokens
  supply_masks,  // words
  collect,       // the digest of the last results; scored tokens, vectors
  stop,
};

// What a rank has to carry orders out with.
struct Station {
  World& world;
  Topology topology;
  std::unique_ptr<Backend> backend;
  Groups groups;
};

// Carries out orders until told to stop. If one fails, it ends the job.
void obey(const Station& station, const std::function<const Program&()>& whole);

// Tells apart the models that ranks may have found under one name.
uint64_t fingerprint(const Program& whole);

uint64_t digest(const std::vector<ScoredToken>& results);

}  // namespace sluice::ranks
