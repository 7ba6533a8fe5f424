#include <algorithm>

#include "backends/cpu/ops/attention.h"
#include "base/format.h"
#include "tensor/rows.h"

// Latent attention in the absorbed form, which is attention to one KV head between two products for each query head.
namespace sluice::cpu {
namespace {

// Quantised weights share their scales along a row, so they become f32.
class Transposed final : public RowSource {
 public:
  explicit Transposed(Matrix matrix) : matrix_(std::move(matrix)) { matrix_.scale = 1; }

  MatrixView shape(int rows) const {
    return {.format = matrix_.format == WeightFormat::bf16 ? WeightFormat::bf16 : WeightFormat::f32,
            .rows = rows,
            .cols = matrix_.rows};
  }

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    RowBuffer stored;
    const MatrixView from = read_rows(matrix_, 0, matrix_.rows, stored);
    MatrixView view = shape(count);
    buffer.resize(view.code_bytes());
    view.codes = buffer.data();
    const int bits = code_bits(view.format);
    std::byte* to = buffer.data();
    for (int input = first; input < first + count; ++input) {
      const std::vector<int32_t>* order = matrix_.input_order.get();
      const auto col = order != nullptr ? static_cast<int>(std::ranges::find(*order, input) - order->begin()) : input;
      for (int row = 0; row < from.rows; ++row, to += bits / 8) {
        const uint32_t code = bits_of(from.weight(row, col)) >> (32 - bits);
        memcpy(to, &code, bits / 8);
      }
    }
    return view;
  }

  void release(int /*first*/, int /*count*/) const override { release_rows(matrix_, 0, matrix_.rows); }

 private:
  Matrix matrix_;
};

Matrix transposed(const Matrix& matrix) {
  const auto source = std::make_shared<const Transposed>(matrix);
  MatrixView view = source->shape(matrix.cols);
  view.source = source.get();
  view.scale = matrix.scale;
  return {view, matrix.name + "^T", source, matrix.file_backed};
}

Matrix some_rows(Matrix matrix, int first, int count) {
  static_cast<MatrixView&>(matrix) = slice_rows(matrix, first, count);
  matrix.name += format("[{}:{}]", first, first + count);
  return matrix;
}

class Latent {
 public:
  Latent(Planner& planner, const Op& op, const op::LatentAttention& attention)
      : op_(attention),
        shape_(attention.shape),
        absorbed_width_(int64_t{shape_.heads + 1} * shape_.cached()),
        absorbed_(planner.buffer<float>(planner.capacity.rows * absorbed_width_)),
        means_(planner.buffer<float>(int64_t{planner.capacity.rows} * shape_.heads * shape_.latent_dim)),
        rotations_(planner.rotations({attention.frequencies})),
        attend_(plan_attention(planner, op,
                               {.shape = {shape_.heads, 1, shape_.cached()}, .score_scale = attention.score_scale},
                               {absorbed_, absorbed_width_, means_, &attention, shape_.latent_dim})) {
    planner.expect_products(shape_.heads);
    const int head_rows = shape_.key_dim + shape_.value_dim;
    for (int head = 0; head < shape_.heads; ++head) {
      keys_.push_back(planner.pack_derived(transposed(some_rows(op_.expand, head * head_rows, shape_.key_dim))));
    }
    for (int head = 0; head < shape_.heads; ++head) {
      values_.push_back(
          planner.pack_derived(some_rows(op_.expand, head * head_rows + shape_.key_dim, shape_.value_dim)));
    }
  }

  void run(Frame& frame) const {
    const int64_t heads = shape_.heads;
    for (int64_t head = 0; head < heads; ++head) {
      frame.gemm.add(
          {.data = frame[op_.queries] + head * query_dim(), .rows = frame.row_count(), .stride = heads * query_dim()},
          {.weight = keys_[head], .y = frame[absorbed_] + head * shape_.cached(), .stride = absorbed_width_});
    }
    frame.gemm.run();
    frame.team.for_each_row(frame.row_count(), heads * shape_.shared_dim + shape_.cached(),
                            [&](int row, std::byte* /*scratch*/) { complete(frame, row); });
    attend_(frame);
    for (int64_t head = 0; head < heads; ++head) {
      frame.gemm.add({.data = frame[means_] + head * shape_.latent_dim,
                      .rows = frame.row_count(),
                      .stride = heads * shape_.latent_dim},
                     {.weight = values_[head],
                      .y = frame[op_.output] + head * shape_.value_dim,
                      .stride = heads * shape_.value_dim});
    }
    frame.gemm.run();
  }

 private:
  int64_t query_dim() const { return shape_.key_dim + shape_.shared_dim; }

  // Gives a row of `absorbed_` its key, and the shared part of each query.
  void complete(Frame& frame, int64_t row) const {
    float* absorbed = frame[absorbed_] + row * absorbed_width_;
    const auto add_shared = [&](int64_t head, const float* from) {
      float* to = absorbed + head * shape_.cached() + shape_.latent_dim;
      std::copy_n(from, shape_.shared_dim, to);
      if (const int pairs = static_cast<int>(op_.frequencies.size()); pairs > 0) {
        const float* cosines = frame[rotations_] + 2 * row * pairs;
        frame.kernels.rotate(to, cosines, cosines + pairs, pairs, op_.interleaved);
      }
    };
    for (int head = 0; head < shape_.heads; ++head) {
      add_shared(head, frame[op_.queries] + (row * shape_.heads + head) * query_dim() + shape_.key_dim);
    }
    const float* latent = frame[op_.latent] + row * shape_.cached();
    frame.kernels.normalise(latent, op_.norm, absorbed + absorbed_width_ - shape_.cached());
    add_shared(shape_.heads, latent + shape_.latent_dim);
  }

  const op::LatentAttention& op_;
  op::LatentAttention::Shape shape_;
  int64_t absorbed_width_;
  Buffer<float> absorbed_;  // a row holds each head's query, then the key
  Buffer<float> means_;     // of the latents, for each head
  Buffer<float> rotations_;
  std::function<void(Frame&)> attend_;
  std::vector<const PackedMatrix*> keys_, values_;
};

}  // namespace

void plan_op(Planner& planner, const Op& op, const op::LatentAttention& attention) {
  planner.add_whole("latent_attention",
                    [planned = Latent(planner, op, attention)](Frame& frame) { planned.run(frame); });
}

}  // namespace sluice::cpu
