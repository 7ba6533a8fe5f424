#include "cli/vllm_flags.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "base/log.h"

namespace sluice::cli {
namespace {

// Flags that are dropped for one reason. Lists are separated by spaces.
struct Dropped {
  std::string_view switches;  // each also has a --no- form
  std::string_view options;   // each takes a value, and may have a dotted key
  std::string_view values;    // the only ones that mean what Sluice does anyway; empty: any
  std::string_view reason;
};

constexpr std::array kDropped{
    Dropped{.switches = "--enforce-eager --async-scheduling --disable-custom-all-reduce --enable-chunked-prefill "
                        "--disable-cascade-attn --disable-hybrid-kv-cache-manager "
                        "--enable-flashinfer-autotune",
            .options = "--compilation-config -cc --max-cudagraph-capture-size --attention-backend --moe-backend "
                       "--distributed-executor-backend --block-size --swap-space --api-server-count "
                       "--safetensors-load-strategy --gdn-prefill-backend",
            .reason = "it tunes vLLM's internals"},
    Dropped{.switches = "--disable-log-requests --disable-log-stats --disable-uvicorn-access-log",
            .options = "--uvicorn-log-level",
            .reason = "VLLM_LOGGING_LEVEL sets how much Sluice logs"},
    Dropped{.switches = "--omni", .reason = "Sluice knows a video model by its files"},
    Dropped{.switches = "--trust-remote-code", .reason = "Sluice never runs a checkpoint's code"},
    Dropped{.switches = "--enable-prompt-tokens-details", .reason = "usage always has the cached tokens"},
    Dropped{.options = "--mamba-cache-mode --prefix-caching-hash-algo",
            .reason = "Sluice's prefix cache compares tokens, and places its snapshots by itself"},
    Dropped{.switches = "--enable-auto-tool-choice", .reason = "Sluice always looks for calls to a request's tools"},
    Dropped{.options = "--chat-template-content-format",
            .values = "auto string",
            .reason = "templates get a message's content as one string, or as parts if it has images"},
    Dropped{.switches = "--enable-request-id-headers", .reason = "every response has an X-Request-Id"},
    Dropped{.switches = "--skip-mm-profiling --disable-mm-preprocessor-cache",
            .options = "--mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb",
            .reason = "Sluice sizes its caches of images by itself"},
    Dropped{.options = "--dtype", .values = "auto bfloat16 bf16", .reason = "--precision sets dtypes, role by role"},
    Dropped{.options = "--mamba-ssm-cache-dtype", .values = "auto float32", .reason = "recurrent state is always f32"},
    Dropped{.options = "--stream-interval", .reason = "a stream gets its tokens as soon as it can take them"},
    Dropped{.options = "--max-logprobs", .values = "20", .reason = "a token has at most 20 alternatives"},
    Dropped{.options = "--guided-decoding-backend --structured-outputs-config.backend",
            .values = "auto xgrammar",
            .reason = "Sluice's grammars are XGrammar's"},
    Dropped{.switches = "--enable-scale-out", .reason = "the /render endpoints are always there"},
    Dropped{.switches = "--enable-server-load-tracking", .reason = "/load is always there"},
    Dropped{.options = "--scheduling-policy",
            .values = "fcfs priority",
            .reason = "requests run by priority, then in order of arrival"},
    Dropped{.options = "--tokenizer-mode", .values = "auto hf", .reason = "Sluice reads tokenizer.json"},
};

// What Sluice lacks. Any other unknown flag may be a slip, and gets a suggestion.
constexpr std::string_view kRefused =
    "--enable-lora --lora-modules --enable-sleep-mode --kv-transfer-config --otlp-traces-endpoint";

// CLI11's short flags have one letter.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kAbbreviations{
    {{"-tp", "--tensor-parallel-size"},
     {"-pp", "--pipeline-parallel-size"},
     {"-dp", "--data-parallel-size"},
     {"-ep", "--enable-expert-parallel"}}};

std::string spelled_out(const std::string& argument) {
  const std::string flag = argument.substr(0, argument.find('='));
  for (const auto& [brief, whole] : kAbbreviations) {
    if (flag == brief) return std::string(whole) + argument.substr(flag.size());
  }
  return argument;
}

bool lists(std::string_view list, std::string_view word) {
  return word.find(' ') == std::string_view::npos &&
         format(" {} ", list).find(format(" {} ", word)) != std::string::npos;
}

bool is_flag(const std::string& argument) {
  return argument.starts_with("--") ||
         (argument.size() > 1 && argument[0] == '-' && std::isalpha(static_cast<unsigned char>(argument[1])) != 0);
}

}  // namespace

std::vector<std::string> translate_vllm_flags(const std::vector<std::string>& arguments) {
  std::vector<std::string> kept;
  auto next = arguments.begin();
  while (next != arguments.end() && *next != "--") {
    const std::string argument = spelled_out(*next++);
    if (!is_flag(argument)) {
      kept.push_back(argument);
      continue;
    }
    const size_t equals = std::min(argument.find('='), argument.size());
    std::string flag = argument.substr(0, equals);
    std::ranges::replace(flag, '_', '-');
    const std::string option = flag.substr(0, flag.find('.'));
    if (lists(kRefused, option)) fail("{} is not supported; leave it out", option);
    const std::string positive = flag.starts_with("--no-") ? "--" + flag.substr(5) : flag;
    const auto* dropped = std::ranges::find_if(kDropped, [&](const Dropped& entry) {
      return lists(entry.switches, positive) || lists(entry.options, option) || lists(entry.options, flag);
    });
    if (dropped == kDropped.end()) {
      kept.push_back(option + argument.substr(option.size()));  // a dotted key keeps its underscores
      continue;
    }

    if (!lists(dropped->switches, positive)) {
      if (equals == argument.size() && (next == arguments.end() || is_flag(*next))) fail("{} needs a value", flag);
      const std::string value = equals < argument.size() ? argument.substr(equals + 1) : *next++;
      if (!dropped->values.empty() && !lists(dropped->values, value)) {
        fail("{} {} is not supported, so leave it out: {}", flag, value, dropped->reason);
      }
    }
    log::info("{} has no effect: {}", flag, dropped->reason);
  }
  kept.insert(kept.end(), next, arguments.end());
  return kept;
}

}  // namespace sluice::cli
