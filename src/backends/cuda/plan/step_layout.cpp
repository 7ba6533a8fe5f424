#include "backends/cuda/plan/step_layout.h"

#include <algorithm>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/plan/key_ranges.h"
#include "runtime/traffic.h"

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

RunStart start_of(const Step::Sequence& sequence, Token first) {
  RunStart start{sequence.slot, sequence.rows, sequence.decodes(), first, sequence.guess.position};
  for (int i = 0; i < kMaxGuess; ++i) start.guess[i] = sequence.guess.at(sequence.guess.position + i);
  return start;
}

int first_row_of(const StepView& view, const StepCounts& counts, int sequence) {
  return sequence < counts.decodes ? view.decodes[sequence].first_row
                                   : view.prefills[sequence - counts.decodes].first_row;
}

}  // namespace

Bucket Bucket::of(const Program& program, const StepShape& shape) {
  const int decodes = bucket_of(shape.decodes());
  const bool all_decode = shape.prefill_rows == 0 && shape.readouts > 0;  // one graph serves however many are read out
  return {.decode_rows = bucket_of(shape.decode_rows),
          .prefill_rows = bucket_of(shape.prefill_rows),
          .readouts = std::max(bucket_of(shape.readouts), all_decode ? decodes : 0),
          .decodes = decodes,
          .drafts = shape.draft_rows > 0,
          .passes = static_cast<int>(pass_shapes(program, shape).size()),
          .mask_token = program.drafter ? program.drafter->mask_token : std::nullopt};
}

Bucket Bucket::pass() const {
  if (!mask_token) return {.decode_rows = decodes, .readouts = decodes, .decodes = decodes};
  return {.decode_rows = decode_rows, .readouts = std::min(readouts, decode_rows), .decodes = decodes, .drafts = true};
}

void StepNeeds::attend(int blocks, int layer_window) {
  int& most = attention_blocks[layer_window > 0 ? 1 : 0];
  most = std::max(most, blocks);
  window = std::max(window, layer_window);
}

StepLayout::StepLayout(const Gpu& gpu, const Bucket& bucket, int slots, const StepNeeds& needs)
    : bucket_(bucket),
      needs_(needs),
      parallel_ranges_{std::max(gpu.multiprocessors / needs.attention_blocks[0], 1),
                       std::max(gpu.multiprocessors / needs.attention_blocks[1], 1)},
      max_prefills_(std::min(bucket.prefill_rows / 2, slots)),
      query_tile_rows_(query_tile_rows(gpu.hopper)) {
  Bump bump(nullptr);
  take_view(bump, bucket);
  model_bytes_ = static_cast<int>(bump.size());
  take_view(bump, bucket.pass());
  pass_bytes_ = static_cast<int>(bump.size()) - model_bytes_;
}

StepView StepLayout::take_view(Bump& bump, const Bucket& bucket) const {
  const int prefills = bucket.prefill_rows > 0 ? max_prefills_ : 0, chunks = prefills > 0 ? max_chunks() : 0;
  const int more_ranges = bucket.decodes + bucket.decode_rows / kRangeRows;
  const bool windows = needs_.window > 0;
  return {.counts = bump.take<StepCounts>(1),
          .rows = bump.take<Row>(bucket.rows()),
          .decodes = bump.take<DecodeSpan>(bucket.decodes),
          .key_ranges = bump.take<KeyRange>(parallel_ranges(false) + more_ranges),
          .range_lists = bump.take<RangeList>(bucket.decode_rows),
          .window_key_ranges = bump.take<KeyRange>(windows ? parallel_ranges(true) + more_ranges : 0),
          .window_range_lists = bump.take<RangeList>(windows ? bucket.decode_rows : 0),
          .prefills = bump.take<RowSpan>(prefills),
          .first_chunks = bump.take<int>(prefills),
          .chunks = bump.take<RowSpan>(chunks),
          .query_tiles = bump.take<RowSpan>(chunks),
          .readouts = bump.take<ReadoutTask>(bucket.readouts),
          .readout_rows = bump.take<int>(bucket.readouts),
          .extras = needs_.extras ? bump.take<RowExtras>(bucket.rows()) : nullptr,
          .pools = bump.take<PoolTask>(needs_.pooled_width > 0 ? bucket.rows() : 0)};
}

StepView StepLayout::view(const void* base) const {
  Bump bump(base);
  return take_view(bump, bucket_);
}

StepView StepLayout::pass_view(const void* base, int pass) const {
  Bump bump(base);
  bump.take<std::byte>(pass_offset(pass));
  return take_view(bump, bucket_.pass());
}

StepCounts StepLayout::write(const Step& step, std::byte* inbox, const HostVectors& vectors) const {
  const StepView out = view(inbox);
  const std::span starts(reinterpret_cast<RunStart*>(inbox + copied_bytes()), max_sequences());
  for (RunStart& unused : starts.subspan(step.sequences.size())) unused.rows = 0;
  StepCounts counts;
  std::vector<Decode> decodes;
  for (const Step::Sequence& sequence : step.sequences) {
    const int first_row = counts.rows;
    starts[counts.decodes + counts.prefills] = start_of(sequence, step.tokens[first_row]);
    for (int i = 0; i < sequence.rows; ++i, ++counts.rows) {
      out.rows[counts.rows] = {step.tokens[counts.rows], sequence.slot, i};
    }
    if (sequence.decodes()) {
      out.decodes[counts.decodes++] = {first_row, sequence.rows, sequence.slot};
      decodes.push_back({out.decodes[counts.decodes - 1], 0, sequence.position});
      counts.decode_rows += sequence.rows;
      continue;
    }
    const RowSpan whole{first_row, sequence.rows, sequence.slot, sequence.position, 0, 0};
    out.first_chunks[counts.prefills] = counts.chunks;
    out.prefills[counts.prefills++] = whole;
    cut(whole, kChunkRows, out.chunks, counts.chunks);
    cut(whole, query_tile_rows_, out.query_tiles, counts.query_tiles);
  }
  std::ranges::sort(out.query_tiles, out.query_tiles + counts.query_tiles, std::greater{}, &RowSpan::position);
  share_keys(decodes, parallel_ranges(false), out);
  if (needs_.window > 0) share_keys(decodes, parallel_ranges(true), out, needs_.window);
  if (needs_.extras) write_extras(step, vectors.features, out.extras);
  counts.pools = write_pools(step, vectors.pooled, out, counts);

  int masks = 0;
  for (const Step::Readout& readout : step.readouts) {
    const Step::Sequence& sequence = step.sequences[readout.sequence];
    out.readout_rows[counts.readouts] = first_row_of(out, counts, readout.sequence) + readout.row;
    out.readouts[counts.readouts++] = {sequence.slot,        readout.row,     readout.token,
                                       readout.top_logprobs, sequence.drafts, readout.masked ? masks++ : kNoMask};
  }
  *out.counts = counts;
  write_passes(step, inbox);
  return counts;
}

void StepLayout::write_extras(const Step& step, const float* features, RowExtras* extras) const {
  for (size_t row = 0; row < step.tokens.size(); ++row) {
    extras[row] = {.shifts_from_zero = !step.coordinates.empty(), .type = step.types.empty() ? 0 : step.types[row]};
    if (!step.shifts.empty()) std::ranges::copy(step.shifts[row], extras[row].shifts);
    if (!step.coordinates.empty()) std::ranges::copy(step.coordinates[row], extras[row].shifts);
  }
  for (const Step::Features& run : step.features) {
    for (int i = 0; i < run.rows; ++i, features += needs_.feature_width) extras[run.first_row + i].features = features;
  }
}

int StepLayout::write_pools(const Step& step, float* vectors, const StepView& view, const StepCounts& counts) const {
  int tasks = 0;
  for (const Step::Pool& pool : step.pools) {
    const int first = first_row_of(view, counts, pool.sequence) + pool.row, rows = pool.each ? 1 : pool.rows;
    for (int done = 0; done < pool.rows; done += rows, vectors += needs_.pooled_width)
      view.pools[tasks++] = {first + done, rows, vectors};
  }
  return tasks;
}

// Sequences that draft longest come first, so each keeps its row from pass to pass.
void StepLayout::write_passes(const Step& step, std::byte* inbox) const {
  if (bucket_.passes == 0) return;
  std::vector<const Step::Sequence*> drafting;
  drafting.reserve(step.sequences.size());
  for (const Step::Sequence& sequence : step.sequences) drafting.push_back(&sequence);
  std::ranges::stable_sort(drafting, std::greater{}, &Step::Sequence::drafted);
  for (int pass = 0; pass < bucket_.passes; ++pass) {
    const StepView out = pass_view(inbox, pass);
    std::vector<Decode> decodes;
    StepCounts counts;
    for (const Step::Sequence* sequence : drafting) {
      if (sequence->drafted <= pass) break;
      const int slot = sequence->slot;
      const DecodeSpan span{counts.rows, bucket_.mask_token ? 1 + sequence->drafted : 1, slot};
      out.decodes[counts.decodes++] = span;
      decodes.push_back({span, pass, sequence->position + pass});
      // The newest row chooses the draft that follows `offset`.
      const auto read_out = [&](int offset) {
        out.readout_rows[counts.readouts] = counts.rows - 1;
        out.readouts[counts.readouts++] = {slot, offset, kSample, kNoLogprobs, 0, kNoMask};
      };
      out.rows[counts.rows++] = {kDraft, slot, pass};
      if (!bucket_.mask_token) read_out(pass);
      for (int i = 1; bucket_.mask_token && i < span.rows; ++i) {
        out.rows[counts.rows++] = {*bucket_.mask_token, slot, i};
        read_out(i - 1);
      }
    }
    counts.decode_rows = counts.rows;
    if (needs_.extras) std::fill_n(out.extras, counts.rows, RowExtras{});
    share_keys(decodes, parallel_ranges(false), out);
    *out.counts = counts;
  }
}

}  // namespace sluice::cuda
