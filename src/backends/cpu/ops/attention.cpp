#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/planner.h"
#include "base/error.h"

// Flash attention (Dao and others, arXiv 2205.14135) on the GEMM kernel. For each KV head a page holds two matrices in
// panels: its keys as [kPageTokens, head_dim], then its values as [head_dim, kPageTokens], padded to whole groups.
namespace sluice::cpu {
namespace {

static_assert(kPageTokens == kGroupRows);

// The query rows of a task, which are all heads of one KV head for some tokens. They share each read of a page.
constexpr int kBlockQueries = 48;

// A step with fewer tasks than this for each thread cuts each one's pages into parts, and merges their results.
constexpr int kTasksPerThread = 4;

// Neighbouring rows of one sequence.
struct Block {
  int first_row = 0;
  int rows = 0;
  int sequence = 0;
};

class Attention {
 public:
  // The rows of `source` end with the keys and values.
  Attention(Planner& planner, const op::Attention& op, Value source)
      : op_(op),
        source_(source),
        format_(planner.precision[Role::kv_cache] == DType::f16 ? WeightFormat::f16 : WeightFormat::f32),
        dim_(op.shape.head_dim),
        sums_stride_(round_up(dim_, kGroupRows)),
        group_(op.shape.heads / op.shape.kv_heads),
        block_rows_(std::max(1, kBlockQueries / group_)),
        block_queries_(block_rows_ * group_),
        wanted_tasks_(planner.threads == 1 ? 1 : kTasksPerThread * planner.threads),
        query_stride_(op.shape.gated ? 2 * dim_ : dim_),
        qkv_width_(planner.program.info(source).width),
        key_bytes_(kPageTokens * dim_ * code_bits(format_) / 8),
        value_bytes_(kPageTokens * sums_stride_ * code_bits(format_) / 8),
        cache_(planner.page_part(&op, (key_bytes_ + value_bytes_) * op.shape.kv_heads)),
        rotations_(planner.rotations(op.frequencies)),
        blocks_(planner.buffer<Block>(planner.capacity.rows)),
        part_sums_(planner.buffer<float>(sums_stride_ * wanted_tasks_ * block_queries_)),
        part_softmaxes_(planner.buffer<RunningSoftmax>(int64_t{wanted_tasks_} * block_queries_)),
        head_(planner.local<float>(dim_)),
        halves_(planner.local<uint16_t>(dim_)),
        queries_(planner.local<float>(block_queries_ * dim_)),
        scores_(planner.local<float>(int64_t{block_queries_} * kPageTokens)),
        weights_(planner.local<float>(int64_t{block_queries_} * kPageTokens)),
        sums_(planner.local<float>(block_queries_ * sums_stride_)),
        softmaxes_(planner.local<RunningSoftmax>(block_queries_)) {}

  void run(Frame& frame) const {
    const auto several_rows = [](const Batch::Sequence& sequence) { return sequence.rows > 1; };
    if (std::ranges::any_of(frame.sequences, several_rows)) extend_cache(frame, 2);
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
    return frame.pages.at(frame.batcher.slot(slot).pages()[page_index], cache_) + (key_bytes_ + value_bytes_) * kv_head;
  }

  // A query or key head, normalised, scaled and rotated.
  const float* prepare(Frame& frame, int64_t row, int64_t col, const std::optional<op::RmsNorm>& norm, float factor,
                       std::byte* scratch) const {
    const float* x = frame[source_] + row * qkv_width_ + col;
    float* head = head_.in(scratch);
    if (norm) frame.kernels.normalise(x, *norm, head);
    frame.kernels.scale(norm ? head : x, factor, op_.shape.head_dim, head);
    const int pairs = static_cast<int>(op_.frequencies.size());
    const float* cosines = frame[rotations_] + 2 * row * pairs;
    frame.kernels.rotate(head, cosines, cosines + pairs, pairs);
    return head;
  }

  void cache_row(Frame& frame, int row, int kv_head, std::byte* scratch) const {
    const int position = frame.rows[row].position;
    const int64_t token = position % kPageTokens;
    std::byte* page = keys(frame, frame.rows[row].slot, position / kPageTokens, kv_head);
    // Unseen values are multiplied by zero, so what the page's last owner left must not be infinite.
    if (token == 0) memset(page + key_bytes_, 0, value_bytes_);

    const int64_t key_col = qkv_width_ + (kv_head - 2 * op_.shape.kv_heads) * dim_;
    const float* key = prepare(frame, row, key_col, op_.k_norm, 1, scratch);
    const float* value = frame[source_] + row * qkv_width_ + key_col + op_.shape.kv_heads * dim_;
    const auto write = [&]<typename T>(const auto& encode, T* elements) {
      const T* encoded = encode(key);
      T* column = elements + token / kPanelRows * kPanelRows * dim_ + token % kPanelRows;
      for (int64_t d = 0; d < dim_; ++d) column[d * kPanelRows] = encoded[d];
      encoded = encode(value);
      T* values = elements + kPageTokens * dim_ + token * kPanelRows;
      for (int64_t d = 0; d < dim_; d += kPanelRows)
        memcpy(values + d * kPageTokens, encoded + d, sizeof(T) * kPanelRows);
    };
    if (format_ == WeightFormat::f32) return write([](const float* x) { return x; }, reinterpret_cast<float*>(page));
    write(
        [&](const float* x) {
          frame.kernels.to_f16(x, op_.shape.head_dim, halves_.in(scratch));
          return halves_.in(scratch);
        },
        reinterpret_cast<uint16_t*>(page));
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
    if (sequence.rows == 1 && part == parts - 1) cache_row(frame, task.block.first_row, task.kv_head, scratch);
    // From here on, each product prefetches the operand of the next.
    const std::byte* page = keys(frame, first.slot, begin, task.kv_head);
    for (int64_t offset = 0; offset < key_bytes_; offset += kCacheLineBytes) __builtin_prefetch(page + offset);

    const int count = task.block.rows * group_;
    const Staged queries{queries_.in(scratch), count, op_.shape.head_dim};
    for (int i = 0; i < count; ++i) {
      const int64_t col = (task.kv_head * group_ + i % group_) * query_stride_;
      kernels.stage(prepare(frame, task.block.first_row + i / group_, col, op_.q_norm, op_.score_scale, scratch),
                    nullptr, queries, i);
    }
    std::fill_n(partial.sums, count * sums_stride_, 0.0F);
    std::fill_n(partial.softmaxes, count, RunningSoftmax{std::numeric_limits<float>::lowest(), 0});

    const Staged weights{weights_.in(scratch), count, kPageTokens};
    float* scores = scores_.in(scratch);
    const int64_t key_panel = panel_bytes(format_, op_.shape.head_dim);
    const int64_t value_panel = panel_bytes(format_, kPageTokens);
    for (int index = begin; index < end; ++index) {
      const std::byte* values = page + key_bytes_;
      kernels.multiply({queries, {format_, page, key_panel}, scores, kPageTokens, nullptr, values});
      for (int i = 0; i < count; ++i) {
        float* row = scores + int64_t{i} * kPageTokens;
        const int hidden = op_.first_visible(first.position + i / group_) - index * kPageTokens;
        std::fill_n(row, std::min(hidden, kPageTokens), -std::numeric_limits<float>::infinity());
        kernels.weigh_page(row, keys_end(i / group_) - index * kPageTokens, partial.softmaxes[i], weights, i,
                           partial.sums + i * sums_stride_, op_.shape.head_dim);
      }
      page = keys(frame, first.slot, std::min(index + 1, end - 1), task.kv_head);
      for (int d = 0; d < dim_; d += kGroupRows) {
        const int64_t offset = d / kPanelRows * value_panel;
        kernels.multiply({weights,
                          {format_, values + offset, value_panel},
                          partial.sums + d,
                          sums_stride_,
                          partial.sums + d,
                          page + offset});
      }
    }
  }

  void merge(Frame& frame, const Task& task, const Partial& part, const Partial& total) const {
    for (int i = 0; i < task.block.rows * group_; ++i) {
      const float largest = std::max(part.softmaxes[i].largest, total.softmaxes[i].largest);
      const float kept = std::exp(total.softmaxes[i].largest - largest);
      const float added = std::exp(part.softmaxes[i].largest - largest);
      total.softmaxes[i] = {largest, kept * total.softmaxes[i].sum + added * part.softmaxes[i].sum};
      frame.kernels.scale(total.sums + i * sums_stride_, kept, op_.shape.head_dim, total.sums + i * sums_stride_);
      frame.kernels.add_scaled(part.sums + i * sums_stride_, added, op_.shape.head_dim, total.sums + i * sums_stride_);
    }
  }

  void write_output(Frame& frame, const Task& task, const Partial& total) const {
    for (int i = 0; i < task.block.rows * group_; ++i) {
      const int64_t row = task.block.first_row + i / group_;
      const int head = task.kv_head * group_ + i % group_;
      float* y = frame[op_.output] + (row * op_.shape.heads + head) * dim_;
      frame.kernels.scale(total.sums + i * sums_stride_, 1 / total.softmaxes[i].sum, op_.shape.head_dim, y);
      if (!op_.shape.gated) continue;
      frame.kernels.gate_with_sigmoid(y, frame[op_.qkv] + row * qkv_width_ + head * query_stride_ + dim_,
                                      op_.shape.head_dim, y);
    }
  }

  const op::Attention& op_;
  Value source_;
  WeightFormat format_;
  int64_t dim_;
  int64_t sums_stride_;
  int group_;  // query heads for each KV head
  int block_rows_;
  int block_queries_;
  int wanted_tasks_;
  int64_t query_stride_;
  int64_t qkv_width_;
  int64_t key_bytes_, value_bytes_;  // of one head in one page
  CachePart cache_;
  Buffer<float> rotations_;
  Buffer<Block> blocks_;
  Buffer<float> part_sums_;
  Buffer<RunningSoftmax> part_softmaxes_;
  Local<float> head_;
  Local<uint16_t> halves_;
  Local<float> queries_, scores_, weights_, sums_;
  Local<RunningSoftmax> softmaxes_;
};

}  // namespace

void plan_op(Planner& planner, const Op& op, const op::Attention& attention) {
  if (attention.shape.head_dim % kBlockCols != 0) {
    fail("{} has heads of {} dimensions; the CPU kernels need a multiple of {}", op.label, attention.shape.head_dim,
         kBlockCols);
  }
  planner.add_whole("flash_attention",
                    [planned = Attention(planner, attention, attention.qkv)](Frame& frame) { planned.run(frame); });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Store& store) {
  const Attention planned(planner, std::get<op::Attention>(planner.program.drafter->pass[store.attention].kind),
                          store.kv);
  planner.add_whole("store", [planned](Frame& frame) { planned.extend_cache(frame, 1); });
}

}  // namespace sluice::cpu
