#include "text/tokenizer.h"

#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "text/subword/pipeline.h"
#include "text/utf8.h"

namespace sluice {

struct Tokenizer::Impl : subword::Pipeline {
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
  return encode(text, std::nullopt, {.add_special_tokens = add_special_tokens}).tokens;
}

Encoding Tokenizer::encode(std::string_view text, std::optional<std::string_view> second,
                           const EncodeOptions& options) const {
  std::vector<std::vector<Token>> texts;
  for (const std::optional<std::string_view> each : {std::optional(text), second}) {
    if (!each) continue;
    if (const size_t valid = utf8::valid_prefix(*each); valid < each->size()) {
      fail("the text is not UTF-8 at byte {}", valid);
    }
    texts.push_back(impl_->encode(*each));
  }
  return impl_->framing.frame(texts, options);
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens);
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token);
  if (impl_->decoder.strips_first_space && text.starts_with(' ')) text.erase(0, 1);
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
  const std::string_view bytes = tokenizer_->bytes(token);
  if (bytes.empty()) return text;
  tokenizer_->impl_->decoder.append(pending_, bytes, std::exchange(is_first_, false));
  pending_.erase(0, pending_.size() - utf8::append_repaired(text, pending_).size());
  return text;
}

std::string Detokenizer::finish() { return std::string(std::exchange(pending_, {}).empty() ? "" : utf8::kReplacement); }

}  // namespace sluice
