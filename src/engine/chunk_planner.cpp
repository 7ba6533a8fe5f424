#include "engine/chunk_planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace sluice {
namespace {

// Below this a chunk is bound by reading the weights, so a smaller one would stall the streams no less.
constexpr int64_t kSmallestStall = 128;

// GEMMs work on tiles of rows, and a part of one costs as much as the whole.
constexpr int kTileRows = 128;

// Leaves a last, partly filled tile to the next step, if a prompt has to go on there anyway.
void trim_to_tiles(const std::vector<Sequence*>& prompts, int rows) {
  const int surplus = rows % kTileRows;
  const auto goes_on = std::ranges::find_if(prompts, [&](const Sequence* sequence) {
    return sequence->chunk >= kTileRows + surplus && sequence->position + sequence->chunk < sequence->chunk_limit();
  });
  if (goes_on != prompts.end()) (*goes_on)->chunk -= surplus;
}

}  // namespace

struct ChunkPlanner::Budget {
  int rows = 0;
  int readouts = 0;
  int64_t work = std::numeric_limits<int64_t>::max();

  // Sets the smaller half aside.
  Budget split() {
    const Budget half{rows / 2, readouts / 2, work / 2};
    *this = {rows - half.rows, readouts - half.readouts, work - half.work};
    return half;
  }

  void merge(const Budget& other) { *this = {rows + other.rows, readouts + other.readouts, work + other.work}; }
};

ChunkPlanner::ChunkPlanner(const std::optional<StallLimit>& limit)
    : limit_(limit), stall_work_(limit ? limit->rows * row_work(0) : 0) {}

// Half goes to the first prompt in rank, so that none starves, and the remainder to the shortest first, so that none
// waits behind a long one.
int64_t ChunkPlanner::plan(std::vector<Sequence*> prompts, int decode_rows, const Capacity& capacity) const {
  if (prompts.empty()) return 0;
  Sequence& first = *prompts.front();
  Budget budget{.rows = capacity.rows - decode_rows, .readouts = capacity.readouts - decode_rows};
  const bool hurried = limit_ && (decode_rows > 0 || short_behind_long(prompts));
  if (hurried) budget.work = std::max(stall_work_, kSmallestStall * row_work(first.position));
  const Budget set_aside = budget.split();
  grant(first, budget);
  budget.merge(set_aside);

  std::ranges::stable_sort(prompts, {}, [](const Sequence* sequence) {
    return std::pair(sequence->request.priority, sequence->rows_left() - sequence->chunk);
  });
  for (Sequence* sequence : prompts) grant(*sequence, budget);
  if (hurried && budget.rows > 0) trim_to_tiles(prompts, capacity.rows - budget.rows);

  int64_t work = 0;
  for (const Sequence* sequence : prompts) work += sequence->chunk * row_work(sequence->position);
  return work;
}

// A step of little work says more about the cost of any step than about that of work.
void ChunkPlanner::observe_step(int64_t work, double seconds) {
  if (!limit_ || limit_->seconds == 0 || seconds <= 0 || work < stall_work_ / 2) return;
  const auto now = static_cast<double>(stall_work_);
  const double fitting = std::min(static_cast<double>(work) * limit_->seconds / seconds, 2 * now);
  stall_work_ = std::llround(std::lerp(now, fitting, fitting < now ? 0.6 : 0.3));
  stall_work_ = std::max(stall_work_, kSmallestStall * row_work(0));
}

bool ChunkPlanner::short_behind_long(const std::vector<Sequence*>& prompts) const {
  return is_long(work_left(*prompts.front())) && std::ranges::any_of(prompts, [&](const Sequence* sequence) {
           return work_left(*sequence) <= stall_work_ / 2;
         });
}

// Extends the sequence's chunk as far as the budget allows.
void ChunkPlanner::grant(Sequence& sequence, Budget& budget) const {
  const int start = sequence.position + sequence.chunk;
  const int plain_rows = std::max(0, sequence.first_readout() - start);
  const auto rows = static_cast<int>(std::min<int64_t>(
      {sequence.chunk_limit() - start, budget.rows, budget.work / row_work(start), plain_rows + budget.readouts}));
  sequence.chunk += rows;
  budget.rows -= rows;
  budget.readouts -= std::max(0, rows - plain_rows);
  budget.work -= rows * row_work(start);
}

}  // namespace sluice
