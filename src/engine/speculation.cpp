#include "engine/speculation.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "runtime/step.h"

namespace sluice {
namespace {

using Method = SpeculationOptions::Method;

constexpr int kLongestMatch = 64;

// Drafts never change a reply, so none of these can either.
constexpr std::array<std::string_view, 12> kTuningKeys{"attention_backend",
                                                       "disable_by_batch_size",
                                                       "disable_padded_drafter_batch",
                                                       "draft_sample_method",
                                                       "draft_tensor_parallel_size",
                                                       "enforce_eager",
                                                       "max_model_len",
                                                       "moe_backend",
                                                       "parallel_drafting",
                                                       "quantization",
                                                       "use_local_argmax_reduction",
                                                       "code_revision"};

Method method_named(std::string_view name) {
  if (name == "auto") return Method::automatic;
  if (name == "none") return Method::none;
  if (name == "mtp" || name.ends_with("_mtp")) return Method::mtp;
  if (name == "ngram" || name == "ngram_gpu" || name == "[ngram]") return Method::ngram;
  if (name == "dflash") return Method::dflash;
  fail("--speculative-config: the method '{}' is not supported: use auto, none, mtp, ngram or dflash", name);
}

std::string read_text(const std::string& key, const Json& value) {
  if (!value.is_string()) fail("--speculative-config: {} must be a string, not {}", key, to_text(value));
  return value.get<std::string>();
}

int read_count(const std::string& key, const Json& value, int most) {
  if (!value.is_number_integer() || value < 1 || value > most) {
    fail("--speculative-config: {} must be a whole number from 1 to {}, not {}", key, most, to_text(value));
  }
  return value.get<int>();
}

// As in vLLM, a method's name may stand as the model, and a model alone implies its method.
void settle_method(SpeculationOptions& options, std::optional<Method> method) {
  if (options.model == "ngram" || options.model == "[ngram]" || options.model == "mtp") {
    method = method.value_or(method_named(options.model));
    options.model.clear();
  }
  options.method = method.value_or(options.model.empty() ? Method::automatic : Method::dflash);
  if (options.method == Method::dflash && options.model.empty()) {
    fail("--speculative-config: the method dflash needs a model, the drafter's folder or name");
  }
  if (options.method != Method::dflash && !options.model.empty()) {
    fail("--speculative-config: only the method dflash takes a model. An MTP head is read from the served checkpoint");
  }
}

}  // namespace

SpeculationOptions parse_speculation(std::string_view text) {
  if (text.find('{') == std::string_view::npos) {
    SpeculationOptions options;
    settle_method(options, method_named(text));
    return options;
  }
  const Json json = parse_json(text, "--speculative-config");
  if (!json.is_object()) fail("--speculative-config must be none, auto or a JSON object");

  SpeculationOptions options;
  std::optional<Method> method;
  std::optional<int> shortest, longest;
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    if (key == "method") {
      method = method_named(read_text(key, value));
    } else if (key == "model") {
      options.model = read_text(key, value);
    } else if (key == "revision") {
      options.revision = read_text(key, value);
    } else if (key == "num_speculative_tokens") {
      options.drafts = read_count(key, value, kMaxDrafts);
    } else if (key == "prompt_lookup_min") {
      shortest = read_count(key, value, kLongestMatch);
    } else if (key == "prompt_lookup_max") {
      longest = read_count(key, value, kLongestMatch);
    } else if (std::ranges::count(kTuningKeys, key) > 0) {
      log::info("--speculative-config: {} tunes vLLM's drafter, and has no effect here", key);
    } else {
      fail("--speculative-config: the key '{}' is not supported", key);
    }
  }
  settle_method(options, method);
  options.shortest_match = shortest.value_or(std::min(options.shortest_match, longest.value_or(kLongestMatch)));
  options.longest_match = longest.value_or(std::max(options.longest_match, options.shortest_match));
  if (options.shortest_match > options.longest_match) {
    fail("--speculative-config: prompt_lookup_min ({}) must be at most prompt_lookup_max ({})", options.shortest_match,
         options.longest_match);
  }
  return options;
}

}  // namespace sluice
