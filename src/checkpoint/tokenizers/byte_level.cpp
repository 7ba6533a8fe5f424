// How byte-level releases split their text, for the files that only name the way.
#include <algorithm>

#include "checkpoint/tokenizers/parts.h"

namespace sluice::tokenizers {
namespace {

struct Splitting {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each splits the pieces of the one before
  bool ignore_merges = false;
};

constexpr const char* kContractions = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
constexpr const char* kLead = R"([^\r\n\p{L}\p{N}]?)";
constexpr const char* kSpaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

std::string gpt4(const std::string& letters, const std::string& digits) {
  return std::string(kContractions) + "|" + kLead + "[" + letters + "]+|" + digits + R"(| ?[^\s)" + letters +
         R"(\p{N}]+[\r\n]*)" + kSpaces;
}

// Words end where small letters give way to capitals.
std::string by_case(const std::string& without, const std::string& ending, const std::string& digits,
                    const std::string& after_signs) {
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M})" + without + "]";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M})" + without + "]";
  return kLead + upper + "*" + lower + "+" + ending + "|" + kLead + upper + "+" + lower + "*" + ending + "|" + digits +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n)" + after_signs + "]*" + kSpaces;
}

std::vector<Splitting> splittings() {
  const std::string letters = R"(\p{L})", digit = R"(\p{N})", digits = R"(\p{N}{1,3})";
  const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const std::string contraction = std::string(kContractions) + "?";
  const std::string gpt4o = by_case("", contraction, digits, "/");
  const std::string east_asian = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";
  // DeepSeek's first releases list their cased letters, and these are the ones that they leave out.
  const std::string listed_letters =
      R"([\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68})"
      R"(\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]])";
  return {
      {{"gpt-2", "phi-2", "mpt", "olmo", "roberta-bpe", "modern-bert", "granite-docling"}, {gpt2}},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}, {digit, gpt2}},
      {{"falcon"}, {R"([\p{P}$+<=>^~|`]+)", gpt2, "[0-9]{3}"}},
      {{"qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"}, {gpt4(letters, digit)}},
      {{"qwen35"}, {gpt4(R"(\p{L}\p{M})", digit)}},
      {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {gpt4(letters, digits)}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3", "glm4", "glm5"}, {gpt4(letters, digits)}, true},
      {{"tekken", "pixtral"}, {by_case("", "", digit, "/")}, true},
      {{"gpt-4o", "llama4", "minimax-m2"}, {gpt4o}},
      {{"tiny_aya"}, {R"(\d{1,3}(?=(?:\d{3})*\b))", gpt4o}},
      {{"kimi-k2"}, {R"(\p{Han}+|)" + by_case(R"(&&[^\p{Han}])", contraction, digits, "")}, true},
      {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", east_asian, digit}},
      {{"deepseek-llm"},
       {R"([\r\n])", R"(\s?)" + listed_letters + "+",
        R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)", R"(\s+$)", east_asian,
        digit}},
      {{"deepseek-v3"},
       {digits, R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)",
        std::string(R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)") +
            kSpaces}},
  };
}

}  // namespace

std::optional<Parts> byte_level(std::string_view name) {
  for (const Splitting& splitting : splittings()) {
    if (std::ranges::count(splitting.names, name) == 0) continue;
    Json steps = Json::array();
    for (const std::string& pattern : splitting.patterns) {
      steps.push_back({{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", pattern}}}});
    }
    steps.push_back({{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}});
    return Parts{.pre_tokenizer = {{"type", "Sequence"}, {"pretokenizers", steps}},
                 .decoder = {{"type", "ByteLevel"}},
                 .model = {{"type", "BPE"}, {"ignore_merges", splitting.ignore_merges}}};
  }
  return std::nullopt;
}

std::vector<std::string> byte_level_names() {
  std::vector<std::string> names;
  for (const Splitting& splitting : splittings())
    names.insert(names.end(), splitting.names.begin(), splitting.names.end());
  return names;
}

}  // namespace sluice::tokenizers
