#include "text/subword/pipeline.h"

#include "base/error.h"
#include "base/json.h"
#include "text/subword/json_cursor.h"
#include "text/subword/model_reader.h"

namespace sluice::subword {
namespace {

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

void read_added_token(const Json& token, Pipeline& pipeline) {
  const std::string content = token.at("content");
  const AddedTokens::Entry entry{.id = token.at("id"),
                                 .single_word = token.value("single_word", false),
                                 .lstrip = token.value("lstrip", false),
                                 .rstrip = token.value("rstrip", false)};
  const bool normalized = token.value("normalized", false);
  const std::string spelling = normalized ? pipeline.normalizer(content) : content;
  (normalized ? pipeline.normalized_added : pipeline.raw_added).add(spelling, entry);
  pipeline.vocabulary.define(entry.id, spelling);
  pipeline.added[content] = entry.id;
  if (token.value("special", false)) pipeline.special.insert(entry.id);
}

}  // namespace

// "truncation" and "padding" are left out, as transformers leaves them out of a plain call.
Pipeline::Pipeline(std::string_view json) try {
  Document document(json);
  decoder = Decoder(document.root["decoder"]);
  vocabulary = Vocabulary(decoder.alphabet);
  normalizer = Normalizer(document.root["normalizer"]);
  model = read_model(document.model, document.vocab, document.merges, vocabulary);
  pre_tokenizers = read_pre_tokenizers(document.root["pre_tokenizer"], decoder.alphabet, normalizer.marks_spaces());
  framing = Framing(document.root["post_processor"]);
  for (const Json& token : document.root["added_tokens"]) read_added_token(token, *this);
} catch (const Json::exception& error) {
  fail("a component is malformed: {}", error.what());
}

std::vector<Token> Pipeline::encode(std::string_view text) const {
  std::vector<Token> tokens;
  // Each stage feeds the next.
  std::vector<OnPiece> stages(pre_tokenizers.size() + 1);
  stages.back() = model->encoder(tokens);
  for (size_t i = 0; i < pre_tokenizers.size(); ++i) {
    stages[i] = [&, i](std::string_view piece) { pre_tokenizers[i](piece, tokens.empty(), stages[i + 1]); };
  }
  raw_added.split(text, tokens,
                  [&](std::string_view raw) { normalized_added.split(normalizer(raw), tokens, stages[0]); });
  return tokens;
}

}  // namespace sluice::subword
