#include "text/bpe/pipeline.h"

#include <algorithm>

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
  fail("the {} \"{}\" is not supported; Sluice reads byte-level and SentencePiece BPE tokenizers", role, name);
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

bool replaces(const Json& step, std::string_view from, std::string_view to) {
  return type_of(step) == "Replace" && step.at("pattern").value("String", "") == from &&
         step.value("content", "") == to;
}

// The decoder tells the alphabet.
void read_decoder(const Json& component, Pipeline& pipeline) {
  const std::vector<Json> steps = steps_of(component, "decoders");
  std::vector<std::string> types(steps.size());
  std::ranges::transform(steps, types.begin(), type_of);
  const std::string names = join(types, ", ");
  if (names == "ByteLevel") return;
  pipeline.strips_first_space = names == "Replace, ByteFallback, Fuse, Strip" && steps[3].at("content") == " " &&
                                steps[3].at("start") == 1 && steps[3].at("stop") == 0;
  if ((!pipeline.strips_first_space && names != "Replace, ByteFallback, Fuse") ||
      !replaces(steps[0], kSpaceMark, " ")) {
    unsupported("decoder", names.empty() ? "null" : names);
  }
  pipeline.vocabulary = Vocabulary(Alphabet::sentence_piece);
}

void read_normalizer(const Json& component, Pipeline& pipeline) {
  const bool pieces = pipeline.vocabulary.alphabet() == Alphabet::sentence_piece;
  for (const Json& step : steps_of(component, "normalizers")) {
    if (type_of(step) == "NFC") {
      pipeline.nfc = true;
    } else if (pieces && replaces(step, " ", kSpaceMark)) {
      pipeline.normalizer_marks_spaces = true;
    } else if (pieces && type_of(step) == "Prepend" && step.value("prepend", "") == kSpaceMark &&
               !pipeline.normalizer_prepends) {
      pipeline.normalizer_prepends = true;
    } else {
      unsupported("normalizer", type_of(step));
    }
  }
}

// Either it or the normalizer must mark the spaces.
void read_metaspace(const Json& step, Pipeline& pipeline) {
  if (step.is_null() && pipeline.normalizer_marks_spaces) return;
  if (step.is_null() || type_of(step) != "Metaspace") {
    unsupported("pre-tokenizer", step.is_null() ? "without Metaspace" : type_of(step) + " with ByteFallback");
  }
  if (step.value("split", true)) unsupported("Metaspace option", "split");
  if (step.value("replacement", "") != kSpaceMark) unsupported("Metaspace option", "replacement");
  const std::string scheme = step.value("prepend_scheme", "always");
  if (scheme == "never" || !step.value("add_prefix_space", true)) return;
  if (scheme != "first" && scheme != "always") unsupported("prepend_scheme", scheme);
  pipeline.metaspace = scheme == "first" ? Pipeline::Prepend::first : Pipeline::Prepend::always;
}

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
  if (pipeline.vocabulary.alphabet() == Alphabet::sentence_piece) return read_metaspace(component, pipeline);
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
    if (!vocabulary.define(token, spelling)) return;
    // A character's own token comes later, and so is found before the fallback for its byte.
    reachable.insert(fallback_byte(spelling) ? reachable.begin() : reachable.end(), token);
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
    return need(append_unspelled(joined, spelling, vocabulary.alphabet())
                    ? vocabulary.find(std::string_view(joined).substr(start))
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
  if (pipeline.vocabulary.alphabet() == Alphabet::sentence_piece && !is_set("byte_fallback")) {
    unsupported("model", "SentencePiece without byte_fallback");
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
  const std::string spelling = normalized ? pipeline.normalize(content) : content;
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
  read_decoder(document.root["decoder"], *this);
  read_normalizer(document.root["normalizer"], *this);
  read_pre_tokenizer(document.root["pre_tokenizer"], *this);
  read_post_processor(document.root["post_processor"], *this);
  read_model(document, *this);
  for (const Json& token : document.root["added_tokens"]) read_added_token(token, *this);
} catch (const Json::exception& error) {
  fail("a component is malformed: {}", error.what());
}

std::string Pipeline::normalize(std::string_view text) const {
  std::string result = nfc ? to_nfc(text) : std::string(text);
  if (normalizer_prepends && !result.empty()) result.insert(0, kSpaceMark);
  if (normalizer_marks_spaces) result = replaced(result, " ", kSpaceMark);
  return result;
}

}  // namespace sluice::bpe
