#include "backends/cpu/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/ops/transpose.h"
#include "runtime/support.h"

// Flash attention (Dao and others, arXiv 2205.14135) on the GEMM kernel. For each KV head a page holds two matrices in
// panels: its keys as [kPageTokens, head_dim], then its values as [head_dim, kPageTokens], padded to whole groups.
// Where the values are the first columns of the keys, a task makes that second matrix for itself.
namespace sluice::cpu {
namespace {

static_assert(kPageTokens == kGroupRows);

// The query rows of a task, which are all heads of one KV head for some tokens. They share each read of a page.
constexpr int kBlockQueries = 48;

// Where the processor multiplies bf16, a task of at least so many queries converts each page to it. More share that
// cost.
constexpr int kLeastBf16Queries = 24, kBf16BlockQueries = 96;
constexpr int kBf16Cols = 32;  // see Bf16Kernels

// A step with fewer tasks than this for each thread cuts each one's pages into parts, and merges their results.
constexpr int kTasksPerThread = 4;

// A head's rows lie too far apart for the processor's own prefetcher.
constexpr int kLeadRows = 3;

// Neighbouring rows of one sequence.
struct Block {
  int first_row = 0;
  int rows = 0;
  int sequence = 0;
};

class Attention {
 public:
  Attention(Planner& planner, const op::Attention& op, const AttentionArrays& arrays)
      : op_(op),
        arrays_(arrays),
        format_(planner.precision[Role::kv_cache] == DType::f16 ? WeightFormat::f16 : WeightFormat::f32),
        dim_(round_up(op.shape.head_dim, kBlockCols)),
        value_dim_(values_in_keys() ? arrays.values_in_keys : op.shape.head_dim),
        sums_stride_(round_up(value_dim_, kGroupRows)),
        group_(op.shape.heads / op.shape.kv_heads),
        bf16_(dim_ % kBf16Cols == 0 ? planner.kernels.bf16_for(planner.precision) : nullptr),
        block_rows_(std::max(1, (bf16_ != nullptr ? kBf16BlockQueries : kBlockQueries) / group_)),
        block_queries_(block_rows_ * group_),
        wanted_tasks_(planner.threads == 1 ? 1 : kTasksPerThread * planner.threads),
        query_stride_(int64_t{op.shape.head_dim} * (op.shape.gated ? 2 : 1)),
        key_bytes_(kPageTokens * dim_ * code_bits(format_) / 8),
        value_bytes_(kPageTokens * sums_stride_ * code_bits(format_) / 8),
        head_bytes_(key_bytes_ + (values_in_keys() ? 0 : value_bytes_)),
        cache_(op.window_pages ? planner.window_part(arrays.cache_owner, head_bytes_ * op.shape.kv_heads)
                               : planner.page_part(arrays.cache_owner, head_bytes_ * op.shape.kv_heads)),
        rotations_(planner.rotations({op.frequencies, op.axes, op.rotary_gain})),
        blocks_(planner.buffer<Block>(planner.capacity.rows)),
        part_sums_(planner.buffer<float>(sums_stride_ * wanted_tasks_ * block_queries_)),
        part_softmaxes_(planner.buffer<RunningSoftmax>(int64_t{wanted_tasks_} * block_queries_)),
        head_(planner.local<float>(dim_)),
        halves_(planner.local<uint16_t>(dim_)),
        values_(planner.local<std::byte>(values_in_keys() ? value_bytes_ : 0)),
        converted_(planner.local<std::byte>(
            bf16_ != nullptr ? kGroupPanels * panel_bytes(WeightFormat::bf16, std::max(dim_, kPageTokens)) : 0)),
        queries_(planner.local<float>(int64_t{block_queries_} * dim_)),
        scores_(planner.local<float>(int64_t{block_queries_} * kPageTokens)),
        weights_(planner.local<float>(int64_t{block_queries_} * kPageTokens)),
        sums_(planner.local<float>(block_queries_ * sums_stride_)),
        softmaxes_(planner.local<RunningSoftmax>(block_queries_)) {}

  void run(Frame& frame) const {
    const auto several_rows = [](const Batch::Sequence& sequence) { return sequence.rows > 1; };
    if (op_.stores && std::ranges::any_of(frame.sequences, several_rows)) extend_cache(frame, 2);
    attend(frame);
  }

  // For the sequences of at least this many rows. `attend` extends the others' as it reads their last page.
  void extend_cache(Frame& frame, int least_rows) const {
    const int blocks = cut_into_blocks(frame, kPageTokens, least_rows);
    frame.team.run(blocks * op_.shape.kv_heads, [&](int task, std::byte* scratch) {
      const Block block = frame[blocks_][task % blocks];
      for (int row = block.first_row; row < block.first_row + block.rows; ++row) {
        cache_row(frame, row, task / blocks, scratch);
      }
    });
  }

 private:
  struct Task {
    Block block;
    int kv_head = 0;
  };

  // For each query of a task, its weighted values and softmax over some of the pages.
  struct Partial {
    float* sums = nullptr;
    RunningSoftmax* softmaxes = nullptr;
  };

  bool values_in_keys() const { return arrays_.values_in_keys > 0; }

  void attend(Frame& frame) const {
    const int blocks = cut_into_blocks(frame, block_rows_, 1);
    const int wholes = blocks * op_.shape.kv_heads;
    int most_pages = 0;
    for (const Batch::Sequence& sequence : frame.sequences) {
      most_pages = std::max(most_pages, ceil_div(sequence.position + sequence.rows, kPageTokens));
    }
    const int parts = std::clamp(wanted_tasks_ / wholes, 1, most_pages);

    frame.team.run(wholes * parts, [&](int task, std::byte* scratch) {
      const int whole = task / parts;
      const Task work{frame[blocks_][whole % blocks], whole / blocks};
      const Partial partial =
          parts > 1 ? shared_partial(frame, task) : Partial{sums_.in(scratch), softmaxes_.in(scratch)};
      attend_to_part(frame, work, task % parts, parts, partial, scratch);
      if (parts == 1) write_output(frame, work, partial);
    });
    if (parts == 1) return;
    // Few tasks were split, so merging them takes less time than another parallel region would.
    for (int whole = 0; whole < wholes; ++whole) {
      const Task work{frame[blocks_][whole % blocks], whole / blocks};
      const Partial total = shared_partial(frame, whole * parts);
      for (int part = 1; part < parts; ++part) merge(frame, work, shared_partial(frame, whole * parts + part), total);
      write_output(frame, work, total);
    }
  }

  Partial shared_partial(Frame& frame, int64_t task) const {
    return {frame[part_sums_] + task * block_queries_ * sums_stride_, frame[part_softmaxes_] + task * block_queries_};
  }

  // Blocks of kPageTokens start where pages do, so that no two write to one.
  int cut_into_blocks(Frame& frame, int rows, int least_rows) const {
    int count = 0;
    for (int i = 0; i < frame.sequence_count(); ++i) {
      const Batch::Sequence& sequence = frame.sequences[i];
      if (sequence.rows < least_rows) continue;
      const int offset = rows == kPageTokens ? sequence.position : 0;
      for (int done = 0; done < sequence.rows; done += frame[blocks_][count++].rows) {
        frame[blocks_][count] = {sequence.first_row + done,
                                 std::min(rows - (offset + done) % rows, sequence.rows - done), i};
      }
    }
    return count;
  }

  std::byte* keys(Frame& frame, int slot, int page_index, int kv_head) const {
    const Slot& tables = frame.batcher.slot(slot);
    return head_bytes_ * kv_head + (op_.window_pages ? frame.window_pages.at(tables.window_pages()[page_index], cache_)
                                                     : frame.pages.at(tables.pages()[page_index], cache_));
  }

  // A head of the source, normalised, scaled, and padded with zeros.
  float* read_head(Frame& frame, int64_t row, int64_t col, const std::optional<op::RmsNorm>& norm, float factor,
                   std::byte* scratch) const {
    const float* x = frame[arrays_.source] + row * arrays_.source_width + col;
    const auto* later = reinterpret_cast<const std::byte*>(x + kLeadRows * arrays_.source_width);
    for (int64_t offset = 0; offset < int64_t{4} * dim_; offset += kCacheLineBytes) __builtin_prefetch(later + offset);
    float* head = head_.in(scratch);
    if (norm) frame.kernels.normalise(x, *norm, head);
    frame.kernels.scale(norm ? head : x, factor, op_.shape.head_dim, head);
    std::fill(head + op_.shape.head_dim, head + dim_, 0.0F);
    return head;
  }

  const float* rotated(Frame& frame, int64_t row, float* head) const {
    if (const int pairs = static_cast<int>(op_.frequencies.size()); pairs > 0) {
      const float* cosines = frame[rotations_] + 2 * row * pairs;
      frame.kernels.rotate(head, cosines, cosines + pairs, pairs, op_.interleaved);
    }
    return head;
  }

  float query_factor(int position) const {
    if (!op_.query_growth) return op_.score_scale;
    const int periods = position / op_.query_growth->period;
    return op_.score_scale * (1 + op_.query_growth->slope * std::log1p(static_cast<float>(periods)));
  }

  // Calls body(element), whose type is that of the cache.
  template <typename Body>
  void with_element(const Body& body) const {
    format_ == WeightFormat::f32 ? body(float{}) : body(uint16_t{});
  }

  void cache_row(Frame& frame, int row, int kv_head, std::byte* scratch) const {
    const int position = frame.rows[row].position;
    const int64_t token = position % kPageTokens;
    std::byte* page = keys(frame, frame.rows[row].slot, position / kPageTokens, kv_head);
    // Unseen values are multiplied by zero, so what the page's last owner left must not be infinite.
    if (token == 0) values_in_keys() ? memset(page, 0, key_bytes_) : memset(page + key_bytes_, 0, value_bytes_);

    const int64_t all_keys = int64_t{op_.shape.kv_heads} * op_.shape.head_dim;
    const int64_t key_col =
        arrays_.source_width - (values_in_keys() ? 1 : 2) * all_keys + int64_t{kv_head} * op_.shape.head_dim;
    with_element([&]<typename T>(T /*element*/) {
      const auto encode = [&](const float* x) -> const T* {
        if constexpr (std::is_same_v<T, float>) {
          return x;
        } else {
          frame.kernels.to_f16(x, dim_, halves_.in(scratch));
          return halves_.in(scratch);
        }
      };
      const T* key = encode(rotated(frame, row, read_head(frame, row, key_col, op_.k_norm, 1, scratch)));
      T* column = reinterpret_cast<T*>(page) + token / kPanelRows * kPanelRows * dim_ + token % kPanelRows;
      for (int64_t d = 0; d < dim_; ++d) column[d * kPanelRows] = key[d];
      if (values_in_keys()) return;

      const T* value = encode(read_head(frame, row, key_col + all_keys, op_.v_norm, 1, scratch));
      T* values = reinterpret_cast<T*>(page + key_bytes_) + token * kPanelRows;
      for (int64_t d = 0; d < dim_; d += kPanelRows)
        memcpy(values + d * kPageTokens, value + d, sizeof(T) * kPanelRows);
    });
  }

  const std::byte* values_of(const std::byte* page, int tokens, std::byte* scratch) const {
    if (!values_in_keys()) return page + key_bytes_;
    with_element([&]<typename T>(T /*element*/) {
      for (int64_t token = 0; token < tokens; token += kPanelRows) {
        for (int64_t d = 0; d < value_dim_; d += kPanelRows) {
          transpose_square(reinterpret_cast<const T*>(page) + token * dim_ + d * kPanelRows,
                           reinterpret_cast<T*>(values_.in(scratch)) + d * kPageTokens + token * kPanelRows);
        }
      }
    });
    return values_.in(scratch);
  }

  Group converted(const Group& panels, int cols, std::byte* scratch) const {
    bf16_->expand(panels, cols, converted_.in(scratch));
    return {WeightFormat::bf16, converted_.in(scratch), panel_bytes(WeightFormat::bf16, cols), panels.panels};
  }

  void attend_to_part(Frame& frame, const Task& task, int part, int parts, const Partial& partial,
                      std::byte* scratch) const {
    const Kernels& kernels = frame.kernels;
    const Batch::Sequence& sequence = frame.sequences[task.block.sequence];
    const Batch::Row& first = frame.rows[task.block.first_row];
    const auto keys_end = [&](int row) {
      return op_.causal ? first.position + row + 1 : sequence.position + sequence.rows;
    };
    const int skipped = op_.first_visible(first.position) / kPageTokens;
    const int pages = ceil_div(keys_end(task.block.rows - 1), kPageTokens) - skipped;
    const int begin = skipped + pages * part / parts;
    const int end = skipped + pages * (part + 1) / parts;
    if (op_.stores && sequence.rows == 1 && part == parts - 1) {
      cache_row(frame, task.block.first_row, task.kv_head, scratch);
    }
    // From here on, each product prefetches the operand of the next.
    const std::byte* page = keys(frame, first.slot, begin, task.kv_head);
    for (int64_t offset = 0; offset < key_bytes_; offset += kCacheLineBytes) __builtin_prefetch(page + offset);

    const int count = task.block.rows * group_;
    const bool in_bf16 = bf16_ != nullptr && count >= kLeastBf16Queries;
    const Multiplier& multiplier = in_bf16 ? bf16_->multiplier : kernels.floats;
    const auto multiply = [&](Product product) {
      if (in_bf16) product.weights = converted(product.weights, product.x.cols, scratch);
      multiplier.multiply(product);
    };
    const Staged queries{queries_.in(scratch), count, dim_};
    for (int i = 0; i < count; ++i) {
      const int row = task.block.first_row + i / group_;
      float* query = read_head(frame, row, (task.kv_head * group_ + i % group_) * query_stride_, op_.q_norm,
                               query_factor(frame.rows[row].position), scratch);
      multiplier.stage(rotated(frame, row, query), nullptr, queries, i);
    }
    std::fill_n(partial.sums, count * sums_stride_, 0.0F);
    std::fill_n(partial.softmaxes, count, RunningSoftmax{std::numeric_limits<float>::lowest(), 0});

    float* scores = scores_.in(scratch);
    const int64_t key_panel = panel_bytes(format_, dim_);
    const int64_t value_panel = panel_bytes(format_, kPageTokens);
    const int tile_panels = multiplier.tile_panels(count);
    // Such products read too few streams to draw a core's bandwidth, so they prefetch the next page in two.
    const bool one_stream =
        tile_panels == 1 && count <= multiplier.tile_rows && format_ == WeightFormat::f16 && !values_in_keys();
    const auto panels_for = [&](int rows) {
      return std::min(round_up(ceil_div(rows, kPanelRows), tile_panels), kGroupPanels);
    };
    for (int index = begin; index < end; ++index) {
      const int tokens = std::min(keys_end(task.block.rows - 1) - index * kPageTokens, kPageTokens);
      const std::byte* next = keys(frame, first.slot, std::min(index + 1, end - 1), task.kv_head);
      const int64_t second_stream = one_stream && next != page ? head_bytes_ / 2 : 0;
      multiply({.x = queries,
                .weights = {format_, page, key_panel, panels_for(tokens)},
                .y = scores,
                .stride = kPageTokens,
                .ahead = values_in_keys() || second_stream > 0 ? next : page + key_bytes_,
                .second_stream = second_stream});
      if (op_.soft_cap > 0) kernels.soft_cap(scores, op_.soft_cap, count * kPageTokens);

      const Staged weights{weights_.in(scratch), count, round_up(tokens, in_bf16 ? kBf16Cols : kBlockCols)};
      for (int row = 0, i = 0; row < task.block.rows; ++row) {
        const int hidden = std::min(op_.first_visible(first.position + row) - index * kPageTokens, kPageTokens);
        for (int head = 0; head < group_; ++head, ++i) {
          float* own = scores + int64_t{i} * kPageTokens;
          std::fill_n(own, hidden, -std::numeric_limits<float>::infinity());
          // A lone row is staged as it lies.
          kernels.weigh_page(own, keys_end(row) - index * kPageTokens, partial.softmaxes[i],
                             in_bf16 ? Staged{own, 1, weights.cols} : weights, in_bf16 ? 0 : i,
                             partial.sums + i * sums_stride_, value_dim_);
          if (in_bf16) multiplier.stage(own, nullptr, weights, i);
        }
      }

      const std::byte* values = values_of(page, weights.cols, scratch);
      for (int d = 0; d < value_dim_; d += kGroupRows) {
        const int64_t offset = d / kPanelRows * value_panel;
        multiply({.x = weights,
                  .weights = {format_, values + offset, value_panel, panels_for(value_dim_ - d)},
                  .y = partial.sums + d,
                  .stride = sums_stride_,
                  .addend = partial.sums + d,
                  .ahead = next + (second_stream > 0 ? (key_bytes_ + offset) / 2 : offset),
                  .second_stream = second_stream});
      }
      page = next;
    }
  }

  void merge(Frame& frame, const Task& task, const Partial& part, const Partial& total) const {
    for (int i = 0; i < task.block.rows * group_; ++i) {
      const float largest = std::max(part.softmaxes[i].largest, total.softmaxes[i].largest);
      const float kept = std::exp(total.softmaxes[i].largest - largest);
      const float added = std::exp(part.softmaxes[i].largest - largest);
      total.softmaxes[i] = {largest, kept * total.softmaxes[i].sum + added * part.softmaxes[i].sum};
      frame.kernels.scale(total.sums + i * sums_stride_, kept, value_dim_, total.sums + i * sums_stride_);
      frame.kernels.add_scaled(part.sums + i * sums_stride_, added, value_dim_, total.sums + i * sums_stride_);
    }
  }

  void write_output(Frame& frame, const Task& task, const Partial& total) const {
    for (int i = 0; i < task.block.rows * group_; ++i) {
      const int64_t row = task.block.first_row + i / group_;
      const int head = task.kv_head * group_ + i % group_;
      float* y = frame[arrays_.output] + (row * op_.shape.heads + head) * value_dim_;
      const RunningSoftmax softmax = total.softmaxes[i];
      const float sink = op_.sinks.empty() ? 0 : std::exp(op_.sinks[head] - softmax.largest);
      frame.kernels.scale(total.sums + i * sums_stride_, 1 / (softmax.sum + sink), value_dim_, y);
      if (!op_.shape.gated) continue;
      const float* query = frame[arrays_.source] + row * arrays_.source_width + head * query_stride_;
      frame.kernels.gate_with_sigmoid(y, query + value_dim_, value_dim_, y);
    }
  }

  op::Attention op_;
  AttentionArrays arrays_;
  WeightFormat format_;
  int dim_;  // of a key, padded
  int value_dim_;
  int64_t sums_stride_;
  int group_;                // query heads for each KV head
  const Bf16Kernels* bf16_;  // or none
  int block_rows_;
  int block_queries_;
  int wanted_tasks_;
  int64_t query_stride_;
  int64_t key_bytes_, value_bytes_, head_bytes_;  // of one head in one page
  CachePart cache_;
  Buffer<float> rotations_;
  Buffer<Block> blocks_;
  Buffer<float> part_sums_;
  Buffer<RunningSoftmax> part_softmaxes_;
  Local<float> head_;
  Local<uint16_t> halves_;
  Local<std::byte> values_, converted_;
  Local<float> queries_, scores_, weights_, sums_;
  Local<RunningSoftmax> softmaxes_;
};

AttentionArrays arrays_of(const Planner& planner, const op::Attention& attention, Value source) {
  const op::Attention& owner =
      attention.cache_of ? std::get<op::Attention>(planner.program.ops[*attention.cache_of].kind) : attention;
  return {{source.id}, planner.program.info(source).width, {attention.output.id}, &owner};
}

}  // namespace

std::function<void(Frame&)> plan_attention(Planner& planner, const Op& op, const op::Attention& attention,
                                           const AttentionArrays& arrays) {
  if (const int group = attention.shape.heads / attention.shape.kv_heads; group > kMostBlockRows) {
    throw Unsupported(format("{} has {} heads for each key; the CPU kernels take {}", op.label, group, kMostBlockRows));
  }
  return [planned = Attention(planner, attention, arrays)](Frame& frame) { planned.run(frame); };
}

void plan_op(Planner& planner, const Op& op, const op::Attention& attention) {
  planner.add_whole("flash_attention",
                    plan_attention(planner, op, attention, arrays_of(planner, attention, attention.qkv)));
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Store& store) {
  const auto& attention = std::get<op::Attention>(planner.program.drafter->pass[store.attention].kind);
  const Attention planned(planner, attention, arrays_of(planner, attention, store.kv));
  planner.add_whole("store", [planned](Frame& frame) { planned.extend_cache(frame, 1); });
}

}  // namespace sluice::cpu
