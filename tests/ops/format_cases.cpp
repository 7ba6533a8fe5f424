// The coded formats, and matrices that are not plain views of their bytes.
#include <algorithm>
#include <numeric>

#include "base/format.h"
#include "ops/harness/scenario.h"
#include "tensor/coding.h"
#include "tensor/rows.h"

namespace sluice::test {
namespace {

using enum WeightFormat;
using Order = std::shared_ptr<const std::vector<int32_t>>;

constexpr int kVocab = 23;

// An f16 of either sign between 2^-10 and 2^-9, or now and then 0.
void write_scale(Random& random, uint8_t* bytes) {
  const bool zero = random.below(16) == 0;
  bytes[0] = zero ? 0 : random.below(256);
  bytes[1] = zero ? 0 : 0x14 | (random.below(256) & 0x83);
}

void write_block_scales(Random& random, WeightFormat format, uint8_t* block) {
  if (format == mxfp4) {
    block[0] = 118 + random.below(3);
    return;
  }
  uint8_t* scale = block + (format == q2_k ? 80 : format == q3_k ? 108 : format == q6_k ? 208 : 0);
  write_scale(random, scale);
  if (coding_of(format).shift == Coding::Shift::offset) write_scale(random, scale + 2);
}

// Random bytes under finite scales.
Matrix stored(Builder& b, WeightFormat format, int rows, int cols, int group_cols = 128) {
  const MatrixView view{.format = format,
                        .scale_dtype = DType::f16,
                        .rows = rows,
                        .cols = cols,
                        .group_cols = is_integer(format) ? group_cols : 0};
  std::vector<uint8_t> codes(view.code_bytes()), scales(view.scale_bytes() + view.zero_point_bytes());
  for (uint8_t& byte : codes) byte = b.random.below(256);
  for (uint8_t& byte : scales) byte = b.random.below(1 << code_bits(format));
  for (int64_t i = 0; i < view.scale_count(); ++i) write_scale(b.random, &scales[2 * i]);
  for (size_t i = 0; !is_integer(format) && i < codes.size(); i += stored_block(format).bytes) {
    write_block_scales(b.random, format, &codes[i]);
  }
  Matrix matrix = b.raw_matrix(view, codes, scales);
  if (has_zero_points(format)) matrix.zero_points = matrix.scales + view.scale_bytes();
  double squares = 0;
  for (int row = 0; row < std::min(rows, 8); ++row) {
    for (const float weight : dense_row(matrix, row)) squares += weight * weight / std::min(rows, 8);
  }
  matrix.scale = static_cast<float>(1 / std::sqrt(squares));
  return matrix;
}

// The same rows, but only through a source.
Matrix sourced(const Matrix& matrix) {
  struct Copier : RowSource {
    explicit Copier(Matrix whole) : whole(std::move(whole)) {}

    MatrixView read(int first, int count, RowBuffer& buffer) const override {
      MatrixView rows = slice_rows(whole, first, count);
      buffer.assign(rows.codes, rows.codes + rows.code_bytes());
      rows.codes = buffer.data();
      return rows;
    }

    void release(int /*first*/, int /*count*/) const override {}

    Matrix whole;
  };
  const auto source = std::make_shared<Copier>(matrix);
  Matrix result = matrix;
  result.codes = result.scales = result.zero_points = nullptr;
  result.source = source.get();
  result.owner = source;
  return result;
}

Order shuffled(Builder& b, int cols) {
  std::vector<int32_t> order(cols);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < cols; ++i) std::swap(order[i], order[b.random.below(i + 1)]);
  return std::make_shared<const std::vector<int32_t>>(order);
}

Matrix ordered(Builder& b, int rows, const Order& order) {
  Matrix matrix = stored(b, uint4, rows, static_cast<int>(order->size()));
  matrix.input_order = order;
  return matrix;
}

// On the GPU a weight's scale and offset are rounded too.
Scenario swept(const Builder& b, double roundings = 8, const std::vector<int>& rows = few_row_counts()) {
  Scenario scenario{b.program, Script(b.program), {.roundings = roundings}};
  scenario.script.sweep(rows);
  return scenario;
}

Scenario plain(const std::function<Matrix(Builder&)>& make, const std::vector<int>& rows = few_row_counts()) {
  Builder b;
  Matrix matrix = make(b);
  const Value x = b.embed(kVocab, matrix.cols);
  b.linear(b.normed(x), std::move(matrix));
  return swept(b, 8, rows);
}

Scenario embedding(WeightFormat format) {
  Builder b;
  b.embed(stored(b, format, 50, 512));
  return swept(b, 3, {1, 5, 60});
}

// As in a mixed GGUF file, with shards that end inside a strip.
Scenario mixed_shards() {
  Builder b;
  const auto shard = [&](WeightFormat format, int rows) { return sourced(stored(b, format, rows, 256)); };
  b.linears(b.normed(b.embed(kVocab, 256)), {{{shard(q4_k, 136), shard(q4_0, 24), shard(q6_k, 64)}},
                                             {{shard(iq4_xs, 64), shard(iq3_s, 32)}},
                                             {{shard(q8_0, 6), shard(iq4_nl, 6)}}});
  return swept(b);
}

Scenario mlp(WeightFormat gate, WeightFormat up, WeightFormat down) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  const Value inner = b.swiglu(b.normed(x), stored(b, gate, 512, 256), stored(b, up, 512, 256));
  b.add_linear(x, {inner}, stored(b, down, 256, 512));
  return swept(b, 32);
}

// Shards share an order, or have another, or have none.
Scenario act_order() {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  const Order order = shuffled(b, 256);
  b.linears(b.normed(x), {{{ordered(b, 128, order), ordered(b, 64, order)}},
                          {{b.matrix(kBf16, 8, 256)}},
                          {{ordered(b, 32, shuffled(b, 256))}}});
  const Value inner = b.swiglu(b.normed(x), ordered(b, 384, order), ordered(b, 384, order));
  b.add_linear(x, {inner}, ordered(b, 256, shuffled(b, 384)));
  return swept(b, 32);
}

// Every expert is chosen, so no rounding can change the routing.
Scenario experts(const std::function<Matrix(Builder&, bool down)>& make) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  op::Moe moe{.input = b.normed(x), .router = b.matrix(kF32, 3, 256), .top_k = 3, .residual = x};
  for (int i = 0; i < 3; ++i) moe.experts.push_back({make(b, false), make(b, false), make(b, true)});
  b.add(std::move(moe));
  return swept(b, 32);
}

}  // namespace

Cases format_cases() {
  Cases cases{
      {"mixed_shards", mixed_shards},
      {"mlp_q4_k_q6_k", [] { return mlp(q4_k, q4_k, q6_k); }},
      {"mlp_q4_k_q5_k_q8_0", [] { return mlp(q4_k, q5_k, q8_0); }},
      {"mlp_iq2_s_iq3_s_uint4", [] { return mlp(iq2_s, iq3_s, uint4); }},
      {"act_order", act_order},
      {"experts_q4_k_q6_k",
       [] { return experts([](Builder& b, bool down) { return stored(b, down ? q6_k : q4_k, 256, 256); }); }},
      {"experts_in_act_order",
       [] { return experts([](Builder& b, bool) { return ordered(b, 256, shuffled(b, 256)); }); }},
      {"source_of_bf16", [] { return plain([](Builder& b) { return sourced(b.matrix(kBf16, 72, 128)); }); }},
      {"source_of_nvfp4", [] { return plain([](Builder& b) { return sourced(b.matrix(kNvfp4, 72, 128)); }); }},
      {"value_heads_q4_k",
       [] {
         return plain([](Builder& b) {
           Matrix matrix = stored(b, q4_k, 40, 768);
           matrix.columns = {.outer = 2, .inner = 3, .run = 128};
           return matrix;
         });
       }},
  };
  for (auto i = static_cast<size_t>(int4); i < kWeightFormatNames.size(); ++i) {
    const auto type = static_cast<WeightFormat>(i);
    cases.push_back({format("stored_{}", name_of(type)),
                     [=] { return plain([=](Builder& b) { return stored(b, type, 72, 512); }); }});
  }
  for (const int group : {32, 64, 320}) {
    cases.push_back({format("uint4_groups_of_{}", group),
                     [=] { return plain([=](Builder& b) { return stored(b, uint4, 40, 320, group); }); }});
  }
  for (const WeightFormat type : {q4_k, q6_k, q8_0})
    cases.push_back({format("embed_{}", name_of(type)), [=] { return embedding(type); }});
  // One for each of the GPU's packings, then two that are uploaded in several pieces.
  for (const WeightFormat type : {uint4, q4_k, iq4_xs, q6_k, q5_k, q8_0}) {
    cases.push_back(
        {format("large_synthetic_{}", name_of(type)),
         [=] { return plain([=](Builder& b) { return b.matrix(synthetic(type), 2048, 4096); }, all_row_counts()); },
         true});
  }
  for (const WeightFormat type : {uint4, q6_k}) {
    cases.push_back({format("large_{}", name_of(type)),
                     [=] { return plain([=](Builder& b) { return sourced(stored(b, type, 4200, 4096)); }); }, true});
  }
  return cases;
}

}  // namespace sluice::test
