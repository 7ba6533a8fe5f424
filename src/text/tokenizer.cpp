#include "text/tokenizer.h"

#include "base/error.h"
#include "base/file.h"
#include "text/bpe/pipeline.h"
#include "text/utf8.h"

namespace sluice {
namespace {

// One text's way through the pipeline.
class Encoding {
 public:
  Encoding(const bpe::Pipeline& pipeline, std::vector<Token>& tokens) : pipeline_(pipeline), tokens_(tokens) {}

  void add_text(std::string_view text) {
    pipeline_.raw_added.split(text, tokens_,
                              [this](std::string_view raw) { add_normalized(pipeline_.normalize(raw)); });
  }

 private:
  void add_normalized(std::string_view text) {
    pipeline_.normalized_added.split(text, tokens_, [this](std::string_view piece) {
      pipeline_.vocabulary.alphabet() == bpe::Alphabet::sentence_piece ? add_sentence(piece) : add_piece(piece, 0);
    });
  }

  // SentencePiece does not split a text into words.
  void add_sentence(std::string_view text) {
    using enum bpe::Pipeline::Prepend;
    std::string bytes = bpe::replaced(text, bpe::kSpaceMark, " ");
    const bool prepends = pipeline_.metaspace == always || (pipeline_.metaspace == first && tokens_.size() == start_);
    if (prepends && bytes[0] != ' ') bytes.insert(0, " ");
    pipeline_.merger->encode(bytes, scratch_, tokens_);
  }

  void add_piece(std::string_view piece, size_t stage) {
    if (stage == pipeline_.prefix_space_stage && piece[0] != ' ') return add_piece(" " + std::string(piece), stage);
    if (stage == pipeline_.splitters.size()) return pipeline_.merger->encode(piece, scratch_, tokens_);
    pipeline_.splitters[stage].split(piece, [this, stage](std::string_view part) { add_piece(part, stage + 1); });
  }

  const bpe::Pipeline& pipeline_;
  std::vector<Token>& tokens_;
  size_t start_ = tokens_.size();
  bpe::Merger::Scratch scratch_;
};

}  // namespace

struct Tokenizer::Impl : bpe::Pipeline {
  using Pipeline::Pipeline;
};

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json)
    : Tokenizer(read_text(tokenizer_json), tokenizer_json.native()) {}

Tokenizer::Tokenizer(std::string_view json, std::string_view file) {
  try {
    impl_ = std::make_unique<Impl>(json);
  } catch (const Error& error) {
    fail("{}: {}", file, error.what());
  }
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (const size_t valid = utf8::valid_prefix(text); valid < text.size())
    fail("the text is not UTF-8 at byte {}", valid);
  std::vector<Token> tokens;
  if (add_special_tokens) tokens = impl_->prefix;
  Encoding(*impl_, tokens).add_text(text);
  if (add_special_tokens) tokens.insert(tokens.end(), impl_->suffix.begin(), impl_->suffix.end());
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens);
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token);
  if (impl_->strips_first_space && text.starts_with(' ')) text.erase(0, 1);
  return text += detokenizer.finish();
}

std::string_view Tokenizer::bytes(Token token) const { return impl_->vocabulary.bytes(token); }

bool Tokenizer::is_special(Token token) const { return impl_->special.contains(token); }

std::optional<Token> Tokenizer::find(std::string_view bytes) const {
  const auto added = impl_->added.find(std::string(bytes));
  return added != impl_->added.end() ? added->second : impl_->vocabulary.find(bytes);
}

int Tokenizer::size() const { return impl_->vocabulary.size(); }

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens)
    : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {}

std::string Detokenizer::push(Token token) {
  std::string text;
  if (skip_special_tokens_ && tokenizer_->is_special(token)) return text;
  pending_ += tokenizer_->bytes(token);
  pending_.erase(0, pending_.size() - utf8::append_repaired(text, pending_).size());
  return text;
}

std::string Detokenizer::finish() { return std::string(std::exchange(pending_, {}).empty() ? "" : utf8::kReplacement); }

}  // namespace sluice
