#include "backends/cuda/plan/step_layout.h"

#include <algorithm>

#include "backends/cuda/kernels/launches.h"
#include "backends/cuda/plan/memory.h"

namespace sluice::cuda {

namespace {

int bucket_of(int count) {
  return round_up(count, count <= 2 ? 1 : count <= 4 ? 4 : count <= 64 ? 8 : count <= 256 ? 32 : 128);
}

void cut(const RowSpan& whole, int rows, RowSpan* spans, int& count) {
  for (int done = 0; done < whole.rows; done += rows) {
    const int size = std::min(rows, whole.rows - done);
    spans[count++] = {whole.first_row + done, size, whole.slot, whole.position + done, done, whole.rows - done - size};
  }
}

// Gives each decode row a share of the `parallel` ranges in proportion to its keys.
void split_keys(const StepView& view, int parallel, StepCounts& counts) {
  const std::span rows(view.rows, counts.decode_rows);
  int64_t all_pages = 1;
  for (const Row& row : rows) all_pages += ceil_div(row.position, kPageTokens);
  if (all_pages <= parallel)
    parallel = std::max(parallel / 2, 1);  // one block a multiprocessor leaves room for the next GEMM
  for (int index = 0; index < counts.decode_rows; ++index) {
    const Row& row = rows[index];
    const int64_t pages = ceil_div(row.position, kPageTokens);
    const int count = static_cast<int>(std::max<int64_t>(std::min((pages * parallel + 1) / all_pages, pages), 1));
    view.range_lists[index] = {counts.key_ranges, count};
    const auto edge = [&](int i) { return std::min(static_cast<int>(pages * i / count) * kPageTokens, row.position); };
    for (int i = 0; i < count; ++i) view.key_ranges[counts.key_ranges++] = {index, row.slot, edge(i), edge(i + 1)};
  }
}

}  // namespace

StepShape bucket_of(const StepShape& shape) {
  const int decode_rows = bucket_of(shape.decode_rows);
  const bool all_decode = shape.prefill_rows == 0 && shape.readouts > 0;  // one graph serves however many are read out
  return {decode_rows, bucket_of(shape.prefill_rows),
          std::max(bucket_of(shape.readouts), all_decode ? decode_rows : 0)};
}

StepLayout::StepLayout(const Gpu& gpu, const StepShape& bucket, int slots, int attention_blocks)
    : bucket_(bucket),
      parallel_ranges_(std::max(2 * gpu.multiprocessors / attention_blocks, 1)),
      max_prefills_(std::min(bucket.prefill_rows / 2, slots)),
      query_tile_rows_(query_tile_rows(gpu.hopper)) {
  bytes_ = static_cast<int>(reinterpret_cast<uintptr_t>(view(nullptr).counts) + kArenaAlignment);
}

StepView StepLayout::view(const void* base) const {
  Bump bump(base);
  StepView view{};
  view.rows = bump.take<Row>(bucket_.rows());
  view.key_ranges = bump.take<KeyRange>(max_ranges());
  view.range_lists = bump.take<RangeList>(bucket_.decode_rows);
  view.prefills = bump.take<RowSpan>(max_prefills_);
  view.first_chunks = bump.take<int>(max_prefills_);
  view.chunks = bump.take<RowSpan>(max_chunks());
  view.query_tiles = bump.take<RowSpan>(max_chunks());
  view.readouts = bump.take<ReadoutTask>(bucket_.readouts);
  view.readout_rows = bump.take<int>(bucket_.readouts);
  view.counts = bump.take<StepCounts>(1);
  return view;
}

StepCounts StepLayout::write(const Step& step, std::span<int> folded, std::byte* inbox) const {
  const StepView out = view(inbox);
  StepCounts counts;
  for (const Step::Sequence& sequence : step.sequences) {
    const RowSpan whole{counts.rows, sequence.rows, sequence.slot, sequence.position, 0, 0};
    int& checkpoint = folded[sequence.slot];
    if (sequence.position == 0) checkpoint = 0;
    for (int i = 0; i < sequence.rows; ++i, ++counts.rows) {
      out.rows[counts.rows] = {step.tokens[counts.rows], sequence.slot, sequence.position + i, checkpoint};
    }
    const int end = sequence.position + sequence.rows;
    if (sequence.rows > 1 || end % kGdnFoldPeriod == 0) checkpoint = end;
    if (sequence.rows == 1) {
      ++counts.decode_rows;
      continue;
    }
    out.first_chunks[counts.prefills] = counts.chunks;
    out.prefills[counts.prefills++] = whole;
    cut(whole, kChunkRows, out.chunks, counts.chunks);
    cut(whole, query_tile_rows_, out.query_tiles, counts.query_tiles);
  }
  std::ranges::sort(out.query_tiles, out.query_tiles + counts.query_tiles, std::greater{}, &RowSpan::position);
  split_keys(out, parallel_ranges_, counts);

  for (const Step::Readout& readout : step.readouts) {
    const int prefill = readout.sequence - counts.decode_rows;
    const int row = readout.row + (prefill < 0 ? readout.sequence : out.prefills[prefill].first_row);
    out.readout_rows[counts.readouts] = row;
    out.readouts[counts.readouts++] = {out.rows[row].slot, out.rows[row].position + 1, readout.token,
                                       readout.top_logprobs};
  }
  *out.counts = counts;
  return counts;
}

}  // namespace sluice::cuda
