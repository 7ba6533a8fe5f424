#include "base/format.h"
#include "ops/harness/layers.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

// A schedule of steps, for attention and the delta net alike.
using Schedule = void (*)(Script&);

void prefill_then_decode(Script& script) {
  script.step({{0, 70}});
  script.decode(3);
}

void decode_from_nothing(Script& script) {
  script.step({{2}, {0}, {1}});
  script.decode(67);
}

void chunks(Script& script) {
  for (const int rows : {2, 3, 63, 64, 65, 1, 200, 2}) script.step({{1, rows}});
}

void whole_pages(Script& script) {
  script.step({{0, 63}, {1, 64}, {2, 65}, {3, 127}, {4, 128}});
  script.decode(2);
}

void mixed_steps(Script& script) {
  script.step({{3, 40}, {1, 2}});
  script.step({{3}, {1}, {0, 67}, {5, 3}});
  script.step({{0}, {3}, {2}, {5, 66}, {1, 17}});
  script.decode(2);
}

// Long enough to fill and fold any log of recent updates, which the next chunk must then start from.
void decode_between_chunks(Script& script) {
  script.step({{0, 9}, {1, 2}});
  script.decode(3);
  script.step({{0}, {1, 5}, {2, 4}});
  script.decode(37);
  script.step({{0, 70}, {1}, {2, 2}});
  script.decode(18);
}

void reused_slots(Script& script) {
  script.step({{0, 80}, {1, 20}});
  script.decode(5);
  script.admit({.slot = 0});
  script.step({{1}, {0}});
  script.decode(3);
  script.admit({.slot = 1});
  script.step({{0}, {1, 2}});
  script.decode(2);
}

// Within a page and at its end, continued by one row and by a chunk, and after the source has moved on.
void snapshots_after_prefill(Script& script) {
  script.step({{0, 70}, {1, 128}});
  script.snapshot(0, 2);
  script.snapshot(0, 3);
  script.snapshot(1, 4);
  script.snapshot(1, 5);
  script.step({{0, 9}, {1}, {2}, {4, 3}});
  script.step({{0}, {3, 61}, {5}});
  script.decode(3);
}

// At every length of a log of recent updates, into slots whose own logs are of another length.
void snapshots_while_decoding(Script& script) {
  script.step({{0, 59}, {1, 2}, {2, 5}});
  for (int i = 0; i < 10; ++i) {
    script.decode(1);
    script.snapshot(0, 1);
    script.snapshot(0, 2);
    script.step({{1}, {2, 2 + i}});
  }
  script.decode(9);
}

// Two sequences swap slots by way of a third, which works only if the copies keep their order.
void copies_in_order(Script& script) {
  script.step({{0, 67}, {1, 3}});
  script.decode(2);
  script.snapshot(0, 2);
  script.snapshot(1, 0);
  script.snapshot(2, 1);
  script.step({{0}, {1, 4}});
  script.decode(2);
}

// More copies in one step than a GPU launch takes.
void many_copies(Script& script) {
  script.step({{0, 5}, {1, 11}});
  for (int i = 0; i < 200; ++i) script.snapshot(i % 3, (i + 2) % 3);  // into the slot last copied from
  script.step({{0}, {1, 2}, {2}});
}

void many_sequences(Script& script) {
  std::vector<Script::Chunk> prompts(67);
  for (int slot = 0; slot < std::ssize(prompts); ++slot) prompts[slot] = {slot, 1 + slot * 5 % 7};
  script.step(prompts);
  script.decode(2);
}

// More than a GPU block looks up ahead, for long enough to fold their logs at different steps.
void crowd(Script& script) {
  std::vector<Script::Chunk> prompts(270);
  for (int slot = 0; slot < std::ssize(prompts); ++slot) prompts[slot] = {slot, 1 + slot % 2};
  script.step(prompts);
  script.decode(10);
}

void long_context(Script& script) {
  script.step({{1, 1100}});
  script.step({{0, 5}, {1, 1000}});
  script.decode(2);
  script.step({{1}});
  script.step({{0}, {1, 3}});
}

void uneven_contexts(Script& script) {
  script.step({{0, 700}, {1, 3}, {2, 257}, {3, 64}});
  script.step({{4, 4100}});
  script.decode(3);
}

// So many that a GPU merges the ranges of keys in the launch that attends, and some with many ranges or with two.
void long_among_short(Script& script) {
  std::vector<Script::Chunk> prompts(40);
  for (int slot = 0; slot < std::ssize(prompts); ++slot) prompts[slot] = {slot, slot % 13 == 5 ? 6 * slot : 2};
  script.step(prompts);
  script.step({{7, 1300}});
  script.decode(3);
}

struct NamedSchedule {
  const char* name;
  Schedule write;
};

constexpr std::array<NamedSchedule, 11> kSchedules{{{"decode_from_nothing", decode_from_nothing},
                                                    {"chunks", chunks},
                                                    {"whole_pages", whole_pages},
                                                    {"mixed_steps", mixed_steps},
                                                    {"decode_between_chunks", decode_between_chunks},
                                                    {"reused_slots", reused_slots},
                                                    {"snapshots_after_prefill", snapshots_after_prefill},
                                                    {"snapshots_while_decoding", snapshots_while_decoding},
                                                    {"copies_in_order", copies_in_order},
                                                    {"many_copies", many_copies},
                                                    {"many_sequences", many_sequences}}};

Scenario scheduled(const Builder& b, Schedule schedule, const Tolerance& tolerance) {
  Scenario scenario{b.program, Script(b.program), tolerance};
  schedule(scenario.script);
  return scenario;
}

constexpr Tolerance kAttentionTolerance{.roundings = 20, .coarsest = Role::kv_cache};
constexpr Tolerance kDeltaTolerance{.roundings = 24};

using Shape = op::Attention::Shape;
using AttentionEdit = void (*)(Builder&, op::Attention&);

void add_norms(Builder& b, op::Attention& attention) {
  attention.q_norm = b.norm(attention.shape.head_dim);
  attention.k_norm = b.norm(attention.shape.head_dim);
}

Scenario attention(const Shape& shape, Schedule schedule, AttentionEdit edit = nullptr) {
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  op::Attention op =
      b.attention(b.linear({x}, b.exact_projection(qkv_width(shape)), Role::attention_activation), shape);
  if (edit != nullptr) edit(b, op);
  b.add(op);
  return scheduled(b, schedule, kAttentionTolerance);
}

// Scores of several hundred overflow a softmax that does not subtract its maximum.
void sharpen(Builder& /*b*/, op::Attention& attention) {
  attention.frequencies.assign(attention.frequencies.size(), 0);
  attention.score_scale = 16;
}

// Keys and values that E4M3 holds exactly, so an FP8 cache has no excuse.
Scenario exact_fp8_cache(const Shape& shape) {
  Builder b;
  const Value x = b.embed(b.one_hot_table(64, 64));
  const Matrix weights =
      b.bf16_matrix(qkv_width(shape), 64, [&](int, int) { return static_cast<float>(b.random.below(15) - 7) / 4; });
  op::Attention op = b.attention(b.linear({x}, weights, Role::attention_activation), shape);
  op.frequencies.assign(op.frequencies.size(), 0);
  op.key_cache_scale = 0.25F;
  op.value_cache_scale = 0.0625F;
  b.add(op);
  Scenario scenario = scheduled(b, mixed_steps, {.roundings = kAttentionTolerance.roundings});
  scenario.gpu_precision = {{Role::kv_cache, DType::fp8}};
  return scenario;
}

Scenario fp8_cache(const Shape& shape) {
  Scenario scenario = attention(shape, chunks, [](Builder& b, op::Attention& op) {
    add_norms(b, op);
    op.score_scale /= 2;
    op.key_cache_scale = 0.03F;
    op.value_cache_scale = 0.7F;
  });
  scenario.tolerance.roundings = 6;
  scenario.gpu_precision = {{Role::kv_cache, DType::fp8}};
  return scenario;
}

// On the CPU this leaves no rounding to hide a small mistake.
Scenario widest_cache(const Shape& shape) {
  Scenario scenario = attention(shape, mixed_steps, add_norms);
  scenario.script.step({{4, 200}});
  scenario.script.step({{4}});
  scenario.cpu_precision = {{Role::kv_cache, DType::f32}};
  return scenario;
}

using DeltaEdit = void (*)(op::GatedDelta&);

Scenario delta(int key_heads, int value_heads, Schedule schedule, DeltaEdit edit = nullptr) {
  const op::GatedDelta::Shape shape = delta_shape(key_heads, value_heads);
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  op::GatedDelta op = b.gated_delta(
      b.linears({x}, {{{b.exact_projection(shape.channels())}, Role::gdn_input},
                      {{b.exact_projection(value_heads * shape.value_dim)}, Role::gdn_output},
                      {{b.exact_projection(value_heads), b.exact_projection(value_heads)}, Role::gdn_gates}}),
      shape);
  if (edit != nullptr) edit(op);
  b.add(op);
  return scheduled(b, schedule, kDeltaTolerance);
}

// Over a chunk the decay underflows, so a quotient of two cumulative decays would be 0 / 0.
void decay_strongly(op::GatedDelta& op) {
  op.decay_rate = {4, 16, 100, 1};
  op.dt_bias = {0, 3, -4, 120};  // the last overflows a careless softplus
}

void never_decay(op::GatedDelta& op) { op.decay_rate.assign(op.decay_rate.size(), 0); }

// Keys that nearly repeat make the triangular solve of a chunked form hard.
Scenario repeated_tokens() {
  Scenario scenario = delta(1, 2, prefill_then_decode);
  scenario.script = Script(std::vector<Token>{5, 5, 5, 900});
  chunks(scenario.script);
  return scenario;
}

Scenario wide_delta_output(Schedule schedule) {
  Scenario scenario = delta(2, 4, schedule);
  scenario.gpu_precision = {{Role::gdn_output, DType::f32}};
  return scenario;
}

void add_axes(Builder& /*b*/, op::Attention& op) {
  for (size_t j = 0; j < op.frequencies.size(); ++j) op.axes.push_back(j % 3);
}

void add_sinks(Builder& b, op::Attention& op) { op.sinks = b.random.several(op.shape.heads, -2, 8); }

template <int kWindow, bool kOwnPages>
void add_window(Builder& /*b*/, op::Attention& op) {
  op.window = kWindow;
  op.window_pages = kOwnPages;
}

struct NamedEdit {
  const char* name;
  AttentionEdit edit;
};

constexpr std::array<NamedEdit, 11> kVariants{
    {{"unrotated", [](Builder&, op::Attention& op) { op.frequencies.clear(); }},
     {"interleaved", [](Builder&, op::Attention& op) { op.interleaved = true; }},
     {"interleaved_half",
      [](Builder& b, op::Attention& op) {
        add_norms(b, op);
        op.interleaved = true;
        op.frequencies.resize(op.shape.head_dim / 4);
      }},
     {"rotary_gain",
      [](Builder&, op::Attention& op) {
        op.rotary_gain = 1.2F;
        op.frequencies.resize(op.shape.head_dim * 3 / 8);
      }},
     {"axes", add_axes},
     {"query_growth",
      [](Builder&, op::Attention& op) {
        op.query_growth = {0.2F, 16};
      }},
     {"value_norm", [](Builder& b, op::Attention& op) { op.v_norm = b.norm(op.shape.head_dim); }},
     {"soft_cap", [](Builder&, op::Attention& op) { op.soft_cap = 3; }},
     {"sinks", add_sinks},
     {"window_1", add_window<1, false>},
     {"window_20", add_window<20, false>}}};

// A second layer with queries alone, which reads the first's cache across a third of the other kind.
Scenario borrowed_cache(bool window_pages) {
  const Shape shape{4, 2, 128};
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  const auto layer = [&](int width, bool windowed) {
    op::Attention op = b.attention(b.linear({x}, b.exact_projection(width), Role::attention_activation), shape);
    op.window = windowed ? 40 : 0;
    op.window_pages = windowed;
    return op;
  };
  b.add(layer(qkv_width(shape), window_pages));
  const int lender = static_cast<int>(b.program.ops.size()) - 1;
  b.add(layer(qkv_width(shape), false));
  op::Attention borrower = layer(shape.heads * shape.head_dim, window_pages);
  borrower.q_norm = b.norm(shape.head_dim);
  borrower.cache_of = lender;
  borrower.stores = false;
  b.add(borrower);
  return scheduled(b, decode_between_chunks, kAttentionTolerance);
}

void whole_sequences(Script& script) {
  script.step({{0, 70}, {1, 1}, {2, 200}, {3, 64}});
  script.sweep({3, 700});
}

void as_a_tower(Builder& b, op::Attention& op) {
  add_axes(b, op);
  op.causal = false;
}

Scenario latent(int heads, Schedule schedule, const Storage& storage = kBf16,
                void (*edit)(op::LatentAttention&) = nullptr) {
  Builder b;
  op::LatentAttention op = exact_latent(b, b.embed(b.two_hot_table()), latent_shape(heads), storage);
  if (edit != nullptr) edit(op);
  b.add(op);
  return scheduled(b, schedule, {.roundings = 28, .coarsest = Role::kv_cache});
}

Scenario latent_in(DType dtype) {
  Scenario scenario = latent(2, mixed_steps, kBf16, [](op::LatentAttention& op) {
    op.cache_scale = 0.1F;
    op.score_scale /= 2;
  });
  (dtype == DType::fp8 ? scenario.gpu_precision : scenario.cpu_precision) = {{Role::kv_cache, dtype}};
  if (dtype == DType::fp8) scenario.tolerance.roundings = 6;
  return scenario;
}

Scenario kda(int heads, Schedule schedule, DeltaEdit edit = nullptr) {
  Builder b;
  op::GatedDelta op = exact_kda(b, b.embed(b.two_hot_table()), heads);
  if (edit != nullptr) edit(op);
  b.add(op);
  return scheduled(b, schedule, kDeltaTolerance);
}

// Within one head, some channels forget at once and others never.
void decay_unevenly(op::GatedDelta& op) {
  op.decay_rate.assign(op.decay_rate.size(), 16);
  for (size_t j = 0; j < op.dt_bias.size(); ++j) op.dt_bias[j] = std::array{-30.F, -6.F, 0.F, 120.F, -4.F}[j % 5];
}

Scenario mamba(const op::GatedDelta::Shape& shape, Schedule schedule, DeltaEdit edit = nullptr) {
  Builder b;
  op::GatedDelta op = exact_mamba(b, b.embed(b.two_hot_table()), shape);
  if (edit != nullptr) edit(op);
  b.add(op);
  return scheduled(b, schedule, kDeltaTolerance);
}

}  // namespace

Cases variant_cases() {
  Cases cases{{"borrowed_cache", [] { return borrowed_cache(false); }},
              {"borrowed_window_pages", [] { return borrowed_cache(true); }}};
  const auto add = [&](const std::string& name, const Shape& shape, Schedule schedule, AttentionEdit edit) {
    cases.push_back({format("{}_d{}", name, shape.head_dim), [=] { return attention(shape, schedule, edit); }});
  };
  for (const int dim : {64, 128, 256}) {
    for (const NamedEdit& variant : kVariants) add(variant.name, {4, 2, dim}, mixed_steps, variant.edit);
    add("window_128_chunks", {4, 2, dim}, chunks, add_window<128, false>);
    add("window_pages_long_context", {2, 1, dim}, long_context, add_window<300, true>);
  }
  for (const int dim : {32, 80, 96, 512}) add("plain", {4, 2, dim}, mixed_steps, add_norms);
  for (const int dim : {64, 72}) add("tower", {2, 2, dim}, whole_sequences, as_a_tower);
  for (const NamedSchedule& schedule : kSchedules) {
    add(format("window_pages_{}", schedule.name), {4, 2, 64}, schedule.write, add_window<6, true>);
  }
  cases.push_back({"fp8_cache_d512", [] { return exact_fp8_cache({4, 2, 512}); }, true});
  for (const int dim : {48, 96, 192})
    cases.push_back({format("fp8_cache_d{}", dim), [=] { return exact_fp8_cache({4, 2, dim, true}); }, true});
  cases.push_back({"window_pages_long_context_d512",
                   [] {
                     return attention({2, 1, 512}, long_context, add_window<300, true>);
                   },
                   true});
  add("axes_gated", {4, 2, 256, true}, mixed_steps, add_axes);
  add("sinks_long_context", {2, 1, 64}, long_context, add_sinks);
  return cases;
}

Cases latent_cases() {
  Cases cases{
      {"unrotated",
       [] { return latent(2, mixed_steps, kBf16, [](op::LatentAttention& op) { op.frequencies.clear(); }); }},
      {"halves", [] { return latent(2, mixed_steps, kBf16, [](op::LatentAttention& op) { op.interleaved = false; }); }},
      {"long_context", [] { return latent(1, long_context); }},
      {"widest_cache", [] { return latent_in(DType::f32); }, false, true},
      {"fp8_cache", [] { return latent_in(DType::fp8); }, true},
  };
  for (const Storage& storage : {kFp8Rows, kFp8Blocks, kNvfp4, synthetic(WeightFormat::bf16)}) {
    cases.push_back({format("expand_{}", storage.name), [=] { return latent(3, prefill_then_decode, storage); }});
  }
  for (const int heads : {16, 20, 32, 128}) {
    cases.push_back({format("heads{}", heads), [=] { return latent(heads, prefill_then_decode); }, heads > 16});
  }
  for (const NamedSchedule& schedule : kSchedules)
    cases.push_back({schedule.name, [=] { return latent(2, schedule.write); }});
  return cases;
}

Cases kda_cases() {
  Cases cases{{"uneven_decay_chunks", [] { return kda(2, chunks, decay_unevenly); }},
              {"uneven_decay_decode", [] { return kda(2, decode_between_chunks, decay_unevenly); }},
              {"long_context", [] { return kda(1, long_context); }},
              {"heads32", [] { return kda(32, mixed_steps); }, true},
              {"heads32_many_sequences", [] { return kda(32, many_sequences); }, true}};
  for (const NamedSchedule& schedule : kSchedules)
    cases.push_back({schedule.name, [=] { return kda(3, schedule.write); }});
  return cases;
}

Cases mamba_cases() {
  Cases cases{{"strong_decay_chunks", [] { return mamba(mamba_shape(2, 4), chunks, decay_strongly); }},
              {"keys16",
               [] {
                 return mamba({2, 4, 16, 32, 4}, decode_between_chunks);
               },
               true},
              {"d80", [] { return mamba(mamba_shape(1, 4, 80), mixed_steps); }},
              {"heads64", [] { return mamba(mamba_shape(8, 64), mixed_steps); }, true}};
  for (const NamedSchedule& schedule : kSchedules) {
    cases.push_back({schedule.name, [=] { return mamba(mamba_shape(2, 4), schedule.write); }});
  }
  return cases;
}

Cases attention_cases() {
  Cases cases{
      {"long_context_d64",
       [] {
         return attention({2, 1, 64}, long_context);
       }},
      {"sharp_scores",
       [] {
         return attention({4, 2, 64}, mixed_steps, sharpen);
       }},
      {"smollm2",
       [] {
         return attention({9, 3, 64}, mixed_steps);
       }},
      {"qwen3_32b",
       [] {
         return attention({64, 8, 128}, mixed_steps, add_norms);
       },
       true},
      {"qwen3_6_27b",
       [] {
         return attention({24, 4, 256, true}, mixed_steps, add_norms);
       },
       true},
      {"qwen3_6_35b",
       [] {
         return attention({16, 2, 256, true}, mixed_steps, add_norms);
       },
       true},
  };
  for (const int dim : {16, 80, 96}) {
    cases.push_back({.name = format("d{}", dim),
                     .make =
                         [=] {
                           return widest_cache({4, 2, dim, true});
                         },
                     .cpu_only = true});
  }
  for (const int dim : {64, 128, 256}) {
    const Shape usual{.heads = 4, .kv_heads = 2, .head_dim = dim, .gated = dim == 256};
    Shape unusual = usual;
    unusual.gated = !usual.gated;
    const auto add = [&](const std::string& name, const std::function<Scenario()>& make, bool gpu_only = false) {
      cases.push_back({format("d{}_{}", dim, name), make, gpu_only});
    };
    for (const int group : {1, 2, 3, 4, 6, 8, 16}) {
      const int kv_heads = group < 8 ? 2 : 1;
      const Shape shape{group * kv_heads, kv_heads, dim, usual.gated};
      add(format("group{}", group), [=] { return attention(shape, prefill_then_decode); });
    }
    for (const NamedSchedule& schedule : kSchedules) {
      add(schedule.name, [=] { return attention(usual, schedule.write, add_norms); });
    }
    add("widest_cache", [=] { return widest_cache(usual); });
    add(unusual.gated ? "gated" : "ungated", [=] { return attention(unusual, mixed_steps, add_norms); });
    add(
        "uneven_contexts",
        [=] {
          return attention({2, 1, dim, usual.gated}, uneven_contexts, add_norms);
        },
        true);
    add(
        "long_among_short", [=] { return attention(usual, long_among_short, add_norms); }, true);
    const Shape padded{.heads = 10, .kv_heads = 1, .head_dim = dim - 24};
    add(
        "long_among_short_padded_with_sinks", [=] { return attention(padded, long_among_short, add_sinks); }, true);
    add(
        "long_among_short_in_window", [=] { return attention(usual, long_among_short, add_window<150, false>); }, true);
    add(
        "exact_fp8_cache", [=] { return exact_fp8_cache(usual); }, true);
    add(
        "fp8_cache", [=] { return fp8_cache(usual); }, true);
  }
  return cases;
}

Cases delta_cases() {
  Cases cases{
      {"strong_decay_chunks", [] { return delta(2, 4, chunks, decay_strongly); }},
      {"strong_decay_decode", [] { return delta(2, 4, decode_between_chunks, decay_strongly); }},
      {"no_decay", [] { return delta(1, 2, chunks, never_decay); }},
      {"repeated_tokens", repeated_tokens},
      {"long_context", [] { return delta(1, 2, long_context); }},
      {"f32_output_mixed_steps", [] { return wide_delta_output(mixed_steps); }, true},
      {"crowd", [] { return delta(1, 2, crowd); }},
      {"f32_output_many_sequences", [] { return wide_delta_output(many_sequences); }, true},
      {"f32_output_decode", [] { return wide_delta_output(decode_between_chunks); }, true},
  };
  for (const int ratio : {1, 2, 3, 8}) {
    cases.push_back({format("ratio{}", ratio), [=] { return delta(2, 2 * ratio, prefill_then_decode); }});
  }
  for (const int heads : {16, 32, 48, 128}) {
    cases.push_back({format("heads{}", heads), [=] { return delta(16, heads, mixed_steps); }, true});
  }
  for (const NamedSchedule& schedule : kSchedules) {
    cases.push_back({schedule.name, [=] { return delta(2, 4, schedule.write); }});
  }
  return cases;
}

}  // namespace sluice::test
