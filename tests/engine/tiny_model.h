#pragma once

#include "fake_model.h"

namespace sluice::test {

// Attention, then a gated delta net if it is recurrent, at the smallest sizes that still depend on every earlier token.
inline Program tiny_model(const FakeKind& kind) {
  constexpr int kWidth = 8;
  Program program;
  const auto matrix = [](const char* name, int rows) {
    return synthetic_matrix(name, WeightFormat::f32, rows, kWidth, 0.5F);
  };
  const auto value = [&](int width) { return program.add_value(width, Role::activation); };
  const auto norm = [] { return op::RmsNorm{std::vector<float>(kWidth, 1), 1e-6F}; };
  const Value x = value(kWidth), heads = value(3 * kWidth), attended = value(kWidth);
  const Value qkv = value(3 * kWidth), z = value(kWidth), gates = value(2), mixed = value(kWidth);
  program.ops = {
      {"embed", op::Embed{matrix("table", kFakeVocabulary), x}},
      {"qkv", op::Linear{.input = {x}, .outputs = {{{matrix("heads", 3 * kWidth)}, heads}}}},
      {"attention",
       op::Attention{
           .qkv = heads, .shape = {1, 1, kWidth}, .frequencies = {1, 0.1F}, .score_scale = 1, .output = attended}},
      {"in",
       op::Linear{
           .input = {attended, norm()},
           .outputs = {{{matrix("qkv", 3 * kWidth)}, qkv}, {{matrix("z", kWidth)}, z}, {{matrix("ba", 2)}, gates}}}},
      {"delta",
       op::GatedDelta{.qkv = qkv,
                      .z = z,
                      .gates = gates,
                      .shape = {1, 1, kWidth, kWidth, 2},
                      .conv = std::vector<float>(size_t{6} * kWidth, 0.5F),
                      .decay_rate = {0.01F},
                      .dt_bias = {0},
                      .norm = norm(),
                      .output = mixed}},
      {"head", op::Head{{kind.recurrent ? mixed : attended, norm()}, matrix("head", kFakeVocabulary)}}};
  if (kind.pools) program.ops.back().kind = op::Pool{{kind.recurrent ? mixed : attended}};
  if (!kind.recurrent) program.ops.erase(program.ops.end() - 3, program.ops.end() - 1);
  auto& attention = std::get<op::Attention>(program.ops[2].kind);
  attention.causal = kind.causal;
  attention.window = kind.window;
  attention.window_pages = kind.window > 0;
  return program;
}

}  // namespace sluice::test
