#include "text/bpe/pipeline.h"

#include "base/error.h"
#include "base/json.h"
#include "text/bpe/json_cursor.h"
#include "text/bpe/unicode.h"

namespace sluice::bpe {
namespace {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// Digits follows Rust's standard library, which knows the numbers of Unicode 17.
constexpr std::string_view kDigitPattern = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

// A tokenizer.json, with its two long members left as text.
struct Document {
  explicit Document(std::string_view json) {
    JsonCursor cursor(json);
    const auto keep = [&](Json& object, const std::string& key) { object[key] = parse_json(cursor.skip(), key); };
    cursor.members([&](std::string_view section) {
      if (section != "model") return keep(root, std::string(section));
      cursor.members([&](std::string_view key) {
        if (key != "vocab" && key != "merges") return keep(model, std::string(key));
        std::string_view& text = key == "vocab" ? vocab : merges;
        text = cursor.skip();
      });
    });
  }

  Json root = Json::object(), model = Json::object();
  std::string_view vocab, merges;
};

[[noreturn]] void unsupported(std::string_view role, std::string_view name) {
  fail("the {} \"{}\" is not supported; Sluice reads byte-level BPE tokenizers", role, name);
}

// The steps of a component that may be null or a Sequence, which lists them under `key`.
std::vector<Json> steps_of(const Json& component, const char* key) {
  if (component.is_null()) return {};
  if (component.at("type") != "Sequence") return {component};
  std::vector<Json> steps;
  for (const Json& child : component.at(key)) {
    for (Json& step : steps_of(child, key)) steps.push_back(std::move(step));
  }
  return steps;
}

std::string type_of(const Json& step) { return step.at("type"); }

Splitter read_split(const Json& step) {
  const std::string behavior = step.at("behavior");
  if (behavior != "Isolated" && behavior != "Removed") unsupported("Split behavior", behavior);
  const bool isolated = behavior == "Isolated";
  const bool invert = step.value("invert", false);
  const bool literal = step.at("pattern").contains("String");
  return {step.at("pattern").at(literal ? "String" : "Regex").get<std::string>(),
          {.literal = literal, .keep_matches = isolated || invert, .keep_gaps = isolated || !invert}};
}

void read_pre_tokenizer(const Json& component, Pipeline& pipeline) {
  bool byte_level = false;
  for (const Json& step : steps_of(component, "pretokenizers")) {
    const std::string type = type_of(step);
    if (byte_level) unsupported("pre-tokenizer", type + " after ByteLevel");
    if (type == "Split") {
      pipeline.splitters.push_back(read_split(step));
    } else if (type == "Digits") {
      pipeline.splitters.push_back(
          {std::string(kDigitPattern) + (step.value("individual_digits", false) ? "" : "+"), {}});
    } else if (type == "ByteLevel") {
      byte_level = true;
      if (step.value("add_prefix_space", true)) pipeline.prefix_space_stage = pipeline.splitters.size();
      if (step.value("use_regex", true)) pipeline.splitters.push_back({kGpt2Pattern, {}});
    } else {
      unsupported("pre-tokenizer", type);
    }
  }
  if (!byte_level) unsupported("pre-tokenizer", "without ByteLevel");
}

void read_post_processor(const Json& component, Pipeline& pipeline) {
  for (const Json& step : steps_of(component, "processors")) {
    if (type_of(step) == "ByteLevel") continue;  // it changes offsets only
    if (type_of(step) != "TemplateProcessing") unsupported("post-processor", type_of(step));
    std::vector<Token> prefix;
    int sequences = 0;
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        ++sequences;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        (sequences == 0 ? prefix : pipeline.suffix).push_back(id);
      }
    }
    if (sequences != 1) unsupported("post-processor", "TemplateProcessing without exactly one $A");
    pipeline.prefix.insert(pipeline.prefix.begin(), prefix.begin(), prefix.end());
  }
}

void read_vocabulary(JsonCursor cursor, Vocabulary& vocabulary) {
  std::vector<Token> reachable;
  cursor.members([&](std::string_view spelling) {
    const Token token = cursor.natural();
    if (vocabulary.define(token, spelling)) reachable.push_back(token);
  });
  vocabulary.index(reachable);
}

// A merge is "left right" in older files and ["left", "right"] in newer ones.
std::vector<Merger::Merge> read_merges(JsonCursor cursor, const Vocabulary& vocabulary) {
  std::vector<Merger::Merge> merges;
  std::string joined;
  const auto need = [&](std::optional<Token> token) {
    if (!token) fail("merge {} names a token that the vocabulary lacks", merges.size());
    return *token;
  };
  const auto read_part = [&](std::string_view spelling) {
    const size_t start = joined.size();
    return need(append_unspelled(joined, spelling) ? vocabulary.find(std::string_view(joined).substr(start))
                                                   : std::nullopt);
  };
  cursor.elements([&] {
    joined.clear();
    Merger::Merge merge{};
    if (cursor.peek() == '[') {
      cursor.expect('[');
      merge.left = read_part(cursor.string());
      cursor.expect(',');
      merge.right = read_part(cursor.string());
      cursor.expect(']');
    } else {
      const std::string_view line = cursor.string();
      if (line.starts_with("#version")) return;
      merge.left = read_part(line.substr(0, line.find(' ')));
      merge.right = read_part(line.substr(line.find(' ') + 1));
    }
    merge.joined = need(vocabulary.find(joined));
    merges.push_back(merge);
  });
  return merges;
}

void read_model(Document& document, Pipeline& pipeline) {
  const auto is_set = [&](const char* option) {
    const Json& value = document.model[option];
    return !value.is_null() && value != false && value != 0 && value != "";
  };
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(option)) unsupported("BPE option", option);
  }
  if (document.vocab.empty() || document.merges.empty()) fail("the model lacks \"vocab\" or \"merges\"");
  read_vocabulary(JsonCursor(document.vocab), pipeline.vocabulary);
  pipeline.merger.emplace(pipeline.vocabulary, read_merges(JsonCursor(document.merges), pipeline.vocabulary),
                          is_set("ignore_merges"));
  for (const char* option : {"unk_token", "byte_fallback"}) {
    if (is_set(option) && !pipeline.merger->has_every_byte()) unsupported("BPE option", option);
  }
}

void read_added_token(const Json& token, Pipeline& pipeline) {
  const std::string content = token.at("content");
  const AddedTokens::Entry entry{.id = token.at("id"),
                                 .single_word = token.value("single_word", false),
                                 .lstrip = token.value("lstrip", false),
                                 .rstrip = token.value("rstrip", false)};
  const bool normalized = token.value("normalized", false);
  const std::string spelling = normalized && pipeline.nfc ? to_nfc(content) : content;
  (normalized ? pipeline.normalized_added : pipeline.raw_added).add(spelling, entry);
  pipeline.vocabulary.define(entry.id, spelling);
  pipeline.added[content] = entry.id;
  if (token.value("special", false)) pipeline.special.insert(entry.id);
}

}  // namespace

// "truncation" and "padding" are left out, as transformers leaves them out of a plain call.
Pipeline::Pipeline(std::string_view json) try {
  Document document(json);
  if (const std::string type = document.model.value("type", "BPE"); type != "BPE") unsupported("model", type);
  for (const Json& step : steps_of(document.root["normalizer"], "normalizers")) {
    if (type_of(step) != "NFC") unsupported("normalizer", type_of(step));
    nfc = true;
  }
  read_pre_tokenizer(document.root["pre_tokenizer"], *this);
  read_post_processor(document.root["post_processor"], *this);
  std::vector<std::string> decoders;
  for (const Json& step : steps_of(document.root["decoder"], "decoders")) decoders.push_back(type_of(step));
  if (const std::string names = join(decoders, ", "); names != "ByteLevel") {
    unsupported("decoder", names.empty() ? "null" : names);
  }
  read_model(document, *this);
  for (const Json& token : document.root["added_tokens"]) read_added_token(token, *this);
} catch (const Json::exception& error) {
  fail("a component is malformed: {}", error.what());
}

}  // namespace sluice::bpe
