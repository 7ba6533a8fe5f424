// gpt-oss: attention with sinks, sliding in every other layer, and experts with biases.
#include "models/stack.h"

namespace sluice::models {
namespace {

void with_sinks(Stack& s, const Config& c) {
  if (c.positive("swiglu_limit", kSwigluLimit) != kSwigluLimit) c.refuse("swiglu_limit", "Sluice supports only 7");
  s.attention.sinks = true;
  s.usually_slides = [](int layer) { return layer % 2 == 0; };
  s.feed_forward = [c](const Weights& layer, int) {
    nn::Moe moe = nn::Moe::from(layer / "mlp", c, /*renormalise=*/true);
    moe.activation = Activation::clamped_swiglu;
    moe.bias = moe.layout.transposed = moe.layout.interleaved = true;
    return [moe](const nn::Normed& x) { return moe(x, moe.route(moe.weights / "router", x)); };
  };
}

}  // namespace

Families gpt_oss() {
  return {{{"GptOssForCausalLM"},
           stacked(with_sinks),
           R"({"attention_bias": true, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5,
               "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                   "original_max_position_embeddings": 4096}})"}};
}

}  // namespace sluice::models
