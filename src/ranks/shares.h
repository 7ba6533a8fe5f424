#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "runtime/program.h"

// Which columns of each value a rank holds under tensor parallelism (Shoeybi et al., Megatron-LM, arXiv 1909.08053).
namespace sluice::ranks {

// A failure that another number of ranks might not meet.
class Indivisible : public Error {
 public:
  using Error::Error;
};

struct Run {
  int first = 0, count = 0;

  int end() const { return first + count; }
  Run times(int width) const { return {first * width, count * width}; }
  Run after(int offset) const { return {first + offset, count}; }
  bool operator==(const Run&) const = default;
};

// In ascending order. A rank holds them side by side.
using Runs = std::vector<Run>;

// The part of `run` that lies in `within`, counted from the start of that. It may be empty.
Run overlap(const Run& run, const Run& within);

// The elements that belong to `runs`, if each column has `width` of them. Empty stays empty.
std::vector<float> pick(const std::vector<float>& elements, const Runs& runs, int width = 1);

// One of `count` ranks.
struct Share {
  int index = 0, count = 1;

  // These throw Indivisible, and name the things that `what` says.
  Run of(int total, std::string_view what) const;

  // Of heads that several others read. If they are fewer than the ranks, each is on several.
  Run of_shared(int total, std::string_view what) const;
};

// The heads that a rank has of an op.
struct Heads {
  Run own, shared;
};

Heads heads_of(const op::Attention& attention, const Share& share);
Heads heads_of(const op::GatedDelta& delta, const Share& share);
Run heads_of(const op::LatentAttention& attention, const Share& share);

// By the values' ids. A value that is absent is whole on every rank.
using Columns = std::map<int, Runs>;

// Ops with heads or an inner width declare the columns of what they read and write, and a Norm passes them on.
Columns columns_of(const Program& program, const Share& share);

}  // namespace sluice::ranks
