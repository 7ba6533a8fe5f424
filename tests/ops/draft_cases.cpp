// Verification, masks, spill and drafters. Every case also holds the reference back end to its stories.
#include <utility>

#include "base/format.h"
#include "ops/harness/layers.h"
#include "ops/harness/scenario.h"
#include "ops/harness/stories.h"

namespace sluice::test {
namespace {

constexpr int kHidden = 128;
constexpr int kVocab = 211;

struct NamedDrafting {
  const char* name;
  Drafting drafting;
  std::vector<int> prompts;
};

std::vector<NamedDrafting> schedules() {
  return {{"three_drafts", {.steps = 30, .fixed = true}, {50}},
          {"fifteen_drafts", {.steps = 12, .most = 15, .fixed = true}, {1, 60}},
          {"ragged", {.steps = 24, .most = 6}, {1, 2, 63, 120}},
          {"forks", {.steps = 20, .most = 5, .forks = true}, {40, 3, 1, 70}},
          {"beside_prompts", {.steps = 8}, {5, 700, 62}},
          {"many_sequences", {.steps = 4, .fixed = true}, std::vector(35, 3)}};
}

Scenario dictate(const Program& program, const Tolerance& tolerance, const NamedDrafting& schedule) {
  Scenario scenario{program, Script(program), tolerance};
  Random random(4);
  std::vector<Story> stories;
  for (const int size : schedule.prompts) {
    stories.push_back(dictated(random, size, schedule.drafting.samples(), 0, program.vocab_size()));
  }
  tell(scenario.script, stories, schedule.drafting);
  return scenario;
}

// One mixer on exact inputs, whose every row is compared, the rejected ones too.
Scenario attention(const op::Attention::Shape& shape, const NamedDrafting& schedule) {
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  op::Attention op =
      b.attention(b.linear({x}, b.exact_projection(qkv_width(shape)), Role::attention_activation), shape);
  op.q_norm = b.norm(shape.head_dim);
  op.k_norm = b.norm(shape.head_dim);
  b.add(op);
  b.head(b.normed(x), b.matrix(kBf16, b.program.vocab_size(), b.program.info(x).width));
  return dictate(b.program, {.roundings = 20, .coarsest = Role::kv_cache}, schedule);
}

Scenario delta(int key_heads, int value_heads, const NamedDrafting& schedule, bool decay_strongly = false) {
  const op::GatedDelta::Shape shape = delta_shape(key_heads, value_heads);
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  op::GatedDelta op =
      b.gated_delta(b.linears({x}, {{{b.exact_projection(shape.channels())}, Role::gdn_input},
                                    {{b.exact_projection(value_heads * shape.value_dim)}, Role::gdn_output},
                                    {{b.exact_projection(2 * value_heads)}, Role::gdn_gates}}),
                    shape);
  if (decay_strongly) op.decay_rate.assign(value_heads, 60);
  b.add(op);
  b.head(b.normed(x), b.matrix(kBf16, b.program.vocab_size(), b.program.info(x).width));
  return dictate(b.program, {.roundings = 24}, schedule);
}

using Mixer = void (*)(Builder&, Value);

template <bool kOwnPages>
void add_windowed(Builder& b, Value x) {
  const op::Attention::Shape shape{4, 2, 64};
  op::Attention op =
      b.attention(b.linear({x}, b.exact_projection(qkv_width(shape)), Role::attention_activation), shape);
  op.window = 10;
  op.window_pages = kOwnPages;
  b.add(op);
}

// Every option that the GPU's plain kernels leave out, and a second layer that borrows the first's cache.
template <int kDim>
void add_borrowing(Builder& b, Value x) {
  const op::Attention::Shape shape{10, 1, kDim};
  for (const bool stores : {true, false}) {
    const int lender = static_cast<int>(b.program.ops.size()) - 1,
              width = stores ? qkv_width(shape) : shape.heads * kDim;
    op::Attention op = b.attention(b.linear({x}, b.exact_projection(width), Role::attention_activation), shape);
    op.window = 37, op.window_pages = true, op.interleaved = true;
    op.soft_cap = 4;
    op.query_growth = {0.2F, 16};
    op.v_norm = b.norm(kDim);
    op.stores = stores;
    if (!stores) op.cache_of = lender;
    b.add(op);
  }
}

constexpr std::array<std::pair<const char*, Mixer>, 5> kMixers{
    {{"kda", [](Builder& b, Value x) { b.add(exact_kda(b, x, 2)); }},
     {"mamba", [](Builder& b, Value x) { b.add(exact_mamba(b, x, mamba_shape(1, 2))); }},
     {"latent", [](Builder& b, Value x) { b.add(exact_latent(b, x, latent_shape(2))); }},
     {"window", add_windowed<false>},
     {"window_pages", add_windowed<true>}}};

Scenario mixer(Mixer add, const NamedDrafting& schedule) {
  Builder b;
  const Value x = b.embed(b.two_hot_table());
  add(b, x);
  b.head(b.normed(x), b.matrix(kBf16, b.program.vocab_size(), b.program.info(x).width));
  return dictate(b.program, {.roundings = 28, .coarsest = Role::kv_cache}, schedule);
}

constexpr Tolerance kStackTolerance{.roundings = 32, .coarsest = Role::kv_cache};

// A hybrid model. Returns the residual stream after each layer.
std::vector<Value> record_stack(Builder& b) {
  const Value x = b.embed(b.matrix(kBf16, kVocab, kHidden, 30));
  const Value first = b.add_mlp(add_delta(b, x, kBf16, delta_shape(1, 2)), kBf16, 192);
  const Value second = add_moe(b, add_attention(b, first, kBf16, {4, 2, 64, true}), kBf16);
  b.head(b.normed(second), b.matrix(kBf16, kVocab, kHidden));
  return {first, second};
}

// Without kept values, two steps are in flight.
Program keep_nothing(Program program) {
  for (ValueInfo& value : program.values) value.kept = false;
  return program;
}

Scenario stack(const NamedDrafting& schedule) {
  Builder b;
  record_stack(b);
  return dictate(keep_nothing(b.program), kStackTolerance, schedule);
}

using StoryEdit = void (*)(Story&, int index);

// Logits that every device has exactly, of so few tokens that penalties and stops come into play within a step.
Scenario sampling(int vocab, StoryEdit edit) {
  constexpr int kWidth = 64;
  Builder b;
  const Value x = b.embed(b.one_hot_table(vocab, kWidth, 8));
  b.head({x, op::RmsNorm{std::vector<float>(kWidth, 1), 1e-12F}}, b.matrix(kBf16, vocab, kWidth, 2));
  Scenario scenario{keep_nothing(b.program), Script(b.program), {.exact_logits = true}, {{Role::logits, DType::f32}}};
  const Drafting drafting{.steps = vocab > 1000 ? 4 : 12, .most = 7, .forks = true};
  std::vector<Story> stories;
  for (int i = 0; i < 6; ++i) {
    Story story{.text = std::vector<Token>(1 + i % 3, i)};
    story.admission.sampling = {
        .temperature = static_cast<float>(i % 3), .top_k = i > 3 ? 5 : 0, .seed = random_bits(5, i)};
    edit(story, i);
    stories.push_back(decoded(scenario.program, story, drafting.samples()));
  }
  tell(scenario.script, stories, drafting);
  return scenario;
}

void penalise(Story& story, int index) {
  SamplingParams& params = story.admission.sampling;
  params.repetition_penalty = index % 2 == 0 ? 1.5F : 1;
  params.frequency_penalty = index < 4 ? 0.75F : 0;
  params.presence_penalty = index > 1 ? 2 : 0;
}

void bias(Story& story, int /*index*/) {
  for (Token token = 0; token < 20; ++token)
    story.admission.biases.push_back({token, token % 2 == 0 ? 6.0F : -6.0F, 3 * token});
}

void stop(Story& story, int index) {
  for (Token token = 0; token < std::min(2 * index, kMaxStops); ++token) story.admission.stops.push_back(2 * token + 1);
}

void mask(Story& story, int index) {
  story.masked = index != 2;
  if (index % 2 == 1) penalise(story, index);
}

// The drafters below cannot propose the tokens from kFrequent to kFrequent + kOmitted.
constexpr int kFrequent = 128;
constexpr int kOmitted = 64;

op::Attention& attention_at(std::vector<Op>& ops, int index) { return std::get<op::Attention>(ops[index].kind); }

// A layer whose keys and values have shards of their own. Returns its output.
Value add_drafter_layer(Builder& b, Value x, const op::Attention::Shape& shape, bool moe) {
  const int kv_width = shape.kv_heads * shape.head_dim;
  const std::vector<Matrix> shards{b.matrix(kNvfp4, qkv_width(shape) - 2 * kv_width, kHidden),
                                   b.matrix(kNvfp4, kv_width, kHidden), b.matrix(kNvfp4, kv_width, kHidden)};
  op::Attention op = b.attention(b.linears(b.normed(x), {{shards, Role::attention_activation}}).front(), shape);
  op.q_norm = b.norm(shape.head_dim);
  op.k_norm = b.norm(shape.head_dim);
  x = b.add_linear(x, {b.add(op)}, b.matrix(kNvfp4, kHidden, shape.heads * shape.head_dim, 4));
  return moe ? add_moe(b, x, kNvfp4) : b.add_mlp(x, kNvfp4, 192);
}

void add_store(Builder& b, const std::vector<Op>& pass, int attention, op::Operand input) {
  const std::vector<Matrix>& shards = std::get<op::Linear>(pass[attention - 1].kind).outputs.front().shards;
  const Value kv = b.linears(std::move(input), {{{shards[1], shards[2]}, Role::attention_activation}}).front();
  b.program.ops.push_back({"store", op::Store{kv, attention}});
}

Program finish(Builder& b, std::vector<Op> model, Drafter drafter) {
  drafter.upkeep = std::exchange(b.program.ops, std::move(model));
  b.program.drafter = std::move(drafter);
  return keep_nothing(b.program);
}

Program with_mtp(const op::Attention::Shape& shape, bool moe, int omitted = kOmitted) {
  Builder b;
  record_stack(b);
  const std::vector<Op> model = std::exchange(b.program.ops, {});
  op::Join join{std::get<op::Embed>(model.front().kind).table, b.norm(kHidden),
                std::get<op::Head>(model.back().kind).input, b.norm(kHidden)};
  const Matrix projection = b.matrix(kNvfp4, kHidden, 2 * kHidden);
  const auto input = [&] {
    join.output = b.program.add_value(2 * kHidden, Role::linear_input);
    b.program.ops.push_back({"join", join});
    return b.linear({join.output}, projection, Role::residual);
  };

  const op::Operand output = b.normed(add_drafter_layer(b, input(), shape, moe));
  b.head(output, b.matrix(kNvfp4, kVocab - omitted, kHidden));
  Drafter drafter{.pass = std::exchange(b.program.ops, {}), .frequent = kFrequent, .omitted = omitted};
  std::get<op::Join>(drafter.pass[0].kind).hidden = output;
  attention_at(drafter.pass, 3).first_key = 1;
  add_store(b, drafter.pass, 3, {input(), std::get<op::Linear>(drafter.pass[2].kind).input.norm});
  return finish(b, model, drafter);
}

// Two layers: a causal one with a window, if that is not 0, and one that sees all.
Program with_block_drafter(int window) {
  Builder b;
  const std::vector<Value> taps = record_stack(b);
  const std::vector<Op> model = std::exchange(b.program.ops, {});
  Value x = b.embed(std::get<op::Embed>(model.front().kind).table);
  for (int layer = 0; layer < 2; ++layer) x = add_drafter_layer(b, x, {4, 1, 128}, false);
  b.head(b.normed(x), b.matrix(kNvfp4, kVocab - kOmitted, kHidden));
  Drafter drafter{
      .pass = std::exchange(b.program.ops, {}), .frequent = kFrequent, .omitted = kOmitted, .mask_token = 7};
  attention_at(drafter.pass, 2).window = window;
  attention_at(drafter.pass, 2).causal = window > 0;
  attention_at(drafter.pass, 7).causal = false;

  const Value first = b.linear({taps[0]}, b.matrix(kNvfp4, kHidden, kHidden), Role::residual);
  const op::Operand context = b.normed(b.add_linear(first, {taps[1]}, b.matrix(kNvfp4, kHidden, kHidden)));
  for (const int attention : {2, 7}) add_store(b, drafter.pass, attention, context);
  return finish(b, model, drafter);
}

// The stories use only tokens that the drafter lacks, so guesses decide what is accepted. Masks bring the drafts out.
Scenario drafts_of(const Program& program, Drafting drafting, const std::vector<int>& prompts) {
  Scenario scenario{program, Script(program), kStackTolerance};
  drafting.drafter = true;
  Random random(5);
  std::vector<Story> stories;
  for (const int size : prompts) {
    Story& story = stories.emplace_back(dictated(random, size, drafting.samples(), kFrequent, kFrequent + kOmitted));
    story.masked = true;
    story.admission.sampling.temperature = stories.size() % 3 == 0 ? 0.5F : 0;
  }
  tell(scenario.script, stories, drafting);
  return scenario;
}

// So hot that the noise alone chooses, and a drafter that shares it is always right.
Scenario shared_noise() {
  const Program program = with_mtp({4, 2, 64, true}, false, 0);
  Scenario scenario{program, Script(program), kStackTolerance};
  const Drafting drafting{.steps = 14, .most = 4, .drafter = true, .foresees = true, .forks = true};
  std::vector<Story> stories;
  for (int i = 0; i < 4; ++i) {
    const Story story{.admission = {.sampling = {.temperature = 1e5F, .seed = random_bits(6, i)}},
                      .text = std::vector<Token>(2 + 15 * i, i)};
    stories.push_back(decoded(program, story, drafting.samples()));
  }
  tell(scenario.script, stories, drafting);
  return scenario;
}

}  // namespace

Cases draft_cases() {
  const NamedDrafting ragged = schedules()[2];
  Cases cases{
      {"delta_ratio3", [=] { return delta(1, 3, ragged); }},
      {"delta_strong_decay", [=] { return delta(1, 2, ragged, true); }},
      {"attention_d64_group1",
       [=] {
         return attention({2, 2, 64}, ragged);
       }},
      {"attention_d128_group8",
       [=] {
         return attention({8, 1, 128}, schedules()[1]);
       }},
      {"attention_d256_group8",
       [=] {
         return attention({8, 1, 256, true}, schedules()[0]);
       }},
      {"sampling_plain", [] { return sampling(23, [](Story&, int) {}); }},
      {"sampling_penalties", [] { return sampling(23, penalise); }},
      {"sampling_biases", [] { return sampling(23, bias); }},
      {"sampling_stops", [] { return sampling(23, stop); }},
      {"sampling_masks", [] { return sampling(77, mask); }},
      {"sampling_masks_large_vocabulary", [] { return sampling(9001, mask); }},
      {"mtp_shared_noise", shared_noise},
      {"mtp_three_drafts",
       [] {
         return drafts_of(with_mtp({6, 1, 256, true}, false), {.steps = 40, .fixed = true}, {2, 60, 9});
       }},
      {"mtp_moe_forks",
       [] {
         return drafts_of(with_mtp({4, 2, 64, true}, true), {.steps = 24, .most = 5, .forks = true},
                          {1, 62, 330, 4, 2});
       }},
      {"mtp_first_positions",
       [] {
         return drafts_of(with_mtp({2, 1, 128}, false), {.steps = 3, .most = 2}, std::vector(70, 1));
       }},
      {"block_forks",
       [] {
         return drafts_of(with_block_drafter(0), {.steps = 20, .most = 7, .forks = true}, {1, 62, 330, 4, 2});
       }},
      {"block_window",
       [] {
         return drafts_of(with_block_drafter(70), {.steps = 12, .most = 15, .fixed = true}, {5, 200, 60});
       }},
  };
  for (const NamedDrafting& schedule : schedules()) {
    cases.push_back({format("attention_{}", schedule.name), [=] { return attention({6, 1, 256, true}, schedule); }});
    cases.push_back({format("delta_{}", schedule.name), [=] { return delta(2, 4, schedule); }});
    cases.push_back({format("stack_{}", schedule.name), [=] { return stack(schedule); }});
  }
  for (const NamedDrafting& schedule : schedules()) {
    for (const auto& each : kMixers) {
      cases.push_back({format("{}_{}", each.first, schedule.name), [=] { return mixer(each.second, schedule); }});
    }
  }
  NamedDrafting crowd{"", {.steps = 6, .most = 6}, std::vector(35, 3)};
  crowd.prompts[4] = 600, crowd.prompts[20] = 150;
  cases.push_back({"attention_long_among_short", [=] { return attention({6, 1, 256, true}, crowd); }, true});
  cases.push_back({"delta_long_among_short", [=] { return delta(4, 8, crowd); }, true});
  cases.push_back({"borrowing_long_among_short", [=] { return mixer(add_borrowing<96>, crowd); }, true});
  cases.push_back({"borrowing_d96", [=] { return mixer(add_borrowing<96>, ragged); }});
  cases.push_back({"borrowing_d512", [=] { return mixer(add_borrowing<512>, ragged); }, true});
  const Mixer wide_latent = [](Builder& b, Value x) { b.add(exact_latent(b, x, {40, 16, 32, 48, 128})); };
  cases.push_back({"latent_heads40", [=] { return mixer(wide_latent, ragged); }, true});
  const Mixer wide_mamba = [](Builder& b, Value x) { b.add(exact_mamba(b, x, {1, 2, 256, 80, 4})); };
  cases.push_back({"mamba_keys256", [=] { return mixer(wide_mamba, ragged); }, true});
  return cases;
}

}  // namespace sluice::test
