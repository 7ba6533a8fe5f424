#include "checkpoint/gguf/vocabulary.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/gguf/translation.h"

namespace sluice::gguf {
namespace {

// A file only names the way its text is split. These are the steps in each named model's tokenizer.json.
struct PreTokenizer {
  std::vector<std::string_view> names;
  std::string pattern;  // without one, ByteLevel splits as GPT-2 does
  bool lone_digits = false;
  bool ignore_merges = false;  // these also start a text with BOS, unless the file says
};

std::vector<PreTokenizer> pre_tokenizers() {
  const std::string contractions = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const auto gpt4 = [&](const std::string& letters, const std::string& digits) {
    return contractions + "|" + lead + "[" + letters + "]+|" + digits + R"(| ?[^\s)" + letters + R"(\p{N}]+[\r\n]*)" +
           spaces;
  };
  return {
      {.names = {"qwen35"}, .pattern = gpt4(R"(\p{L}\p{M})", R"(\p{N})")},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .pattern = gpt4(R"(\p{L})", R"(\p{N})")},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .pattern = gpt4(R"(\p{L})", R"(\p{N}{1,3})"),
       .ignore_merges = true},
      {.names = {"smaug-bpe", "dbrx"}, .pattern = gpt4(R"(\p{L})", R"(\p{N}{1,3})")},
      {.names = {"tekken"},
       .pattern = lead + upper + "*" + lower + "+|" + lead + upper + "+" + lower +
                  R"(*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces,
       .ignore_merges = true},
      {.names = {"smollm", "starcoder", "refact"}, .lone_digits = true},
      {.names = {"gpt-2"}},
  };
}

[[noreturn]] void unsupported(const File& file, std::string_view key, const std::vector<std::string>& supported) {
  file.refuse(
      sluice::format("{} is {},", key, file.text(key)),
      sluice::format("but Sluice reads only {}; name the original model with --tokenizer", join(supported, ", ")));
}

PreTokenizer pre_tokenizer_of(const File& file) {
  if (file.text("tokenizer.ggml.model") != "gpt2") unsupported(file, "tokenizer.ggml.model", {"gpt2 (byte-level BPE)"});
  constexpr std::string_view kKey = "tokenizer.ggml.pre";
  std::vector<std::string> supported;
  for (PreTokenizer& candidate : pre_tokenizers()) {
    if (std::ranges::count(candidate.names, file.text(kKey)) > 0) return std::move(candidate);
    supported.insert(supported.end(), candidate.names.begin(), candidate.names.end());
  }
  unsupported(file, kKey, supported);
}

// A tree of half a million strings would take ten times as long as writing them out.
void append_string(std::string& json, std::string_view text) {
  json += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      json += sluice::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  json += '"';
}

// Ends a list whose every element is followed by a comma.
void close(std::string& json, std::string_view closing) {
  if (json.back() == ',') json.pop_back();
  json += closing;
}

void append_pipeline(std::string& json, const Vocabulary& vocabulary, const PreTokenizer& pre) {
  const File& file = vocabulary.file;
  if (file.integer("tokenizer.ggml.normalizer.nfc", 0) != 0) json += R"("normalizer":{"type":"NFC"},)";
  json += R"("decoder":{"type":"ByteLevel"},"pre_tokenizer":{"type":"Sequence","pretokenizers":[)";
  if (pre.lone_digits) json += R"({"type":"Digits","individual_digits":true},)";
  if (!pre.pattern.empty()) {
    json += R"({"type":"Split","behavior":"Isolated","pattern":{"Regex":)";
    append_string(json, pre.pattern);
    json += "}},";
  }
  json += sluice::format(R"({{"type":"ByteLevel","add_prefix_space":false,"use_regex":{}}}]}},)", pre.pattern.empty());

  const auto added = [&](std::string_view role, bool fallback) {
    const std::optional<Token> id = vocabulary.id_of(role);
    const bool wanted = file.integer(sluice::format("tokenizer.ggml.add_{}_token", role), fallback) != 0;
    return sluice::format(R"("{}":{{"ids":[{}]}})", role, id && wanted ? std::to_string(*id) : "");
  };
  json += R"("post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"bos"}},{"Sequence":{}},)"
          R"({"SpecialToken":{"id":"eos"}}],"special_tokens":{)" +
          added("bos", pre.ignore_merges) + "," + added("eos", false) + "}},";
}

}  // namespace

Vocabulary::Vocabulary(const File& source)
    : file(source), tokens(file.texts("tokenizer.ggml.tokens")), kinds(file.integers("tokenizer.ggml.token_type")) {
  if (kinds.size() != tokens.size()) file.refuse("tokenizer.ggml.token_type", "must have an entry for each token");
}

std::optional<Token> Vocabulary::id_of(std::string_view role) const {
  const std::string key = sluice::format("tokenizer.ggml.{}_token_id", role);
  if (!file.has(key)) return std::nullopt;
  if (file.integer(key) >= std::ssize(tokens)) file.refuse(key, "is not the id of a token");
  return file.integer(key);
}

std::string tokenizer_json(const File& file) {
  const PreTokenizer pre = pre_tokenizer_of(file);
  const Vocabulary vocabulary(file);
  std::string json = "{";
  append_pipeline(json, vocabulary, pre);

  json += R"("added_tokens":[)";
  for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const int kind = vocabulary.kinds[id];
    if (kind < Vocabulary::unknown || kind > Vocabulary::user_defined) continue;
    json += sluice::format(R"({{"id":{},"special":{},"content":)", id, kind != Vocabulary::user_defined);
    append_string(json, vocabulary.tokens[id]);
    json += "},";
  }
  close(json, sluice::format(R"(],"model":{{"ignore_merges":{},"vocab":{{)", pre.ignore_merges));
  for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.kinds[id] == Vocabulary::unused) continue;
    append_string(json, vocabulary.tokens[id]);
    json.append(":").append(std::to_string(id)).append(",");
  }
  close(json, R"(},"merges":[)");
  for (const std::string_view merge : file.texts("tokenizer.ggml.merges")) {
    append_string(json, merge);
    json += ',';
  }
  close(json, "]}}");
  return json;
}

}  // namespace sluice::gguf
