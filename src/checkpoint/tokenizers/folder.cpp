#include "checkpoint/tokenizers/folder.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/tokenizers/parts.h"

namespace sluice::tokenizers {
namespace {

namespace fs = std::filesystem;
using Role = Piece::Role;

constexpr Token kMaxTokens = 1 << 21;

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    lines.push_back(line.substr(0, line.size() - (line.ends_with('\r') ? 1 : 0)));
  }
  return lines;
}

Token parse_id(std::string_view text) {
  Token id = -1;
  return std::from_chars(text.begin(), text.end(), id).ptr == text.end() ? id : -1;
}

Piece& piece_at(Parts& parts, Token id) {
  if (id < 0 || id >= kMaxTokens) fail("a token's id is not a number from 0 to {}", kMaxTokens - 1);
  if (id >= std::ssize(parts.pieces)) parts.pieces.resize(id + 1, {.role = Role::absent});
  return parts.pieces[id];
}

class Folder {
 public:
  explicit Folder(fs::path path) : path_(std::move(path)), config_(object("special_tokens_map.json")) {
    config_.update(object("tokenizer_config.json"));
  }

  std::string translate() {
    return exists(path_ / "tiktoken.model") ? tiktoken() : exists(path_ / "vocab.txt") ? bert() : gpt2();
  }

 private:
  Json object(const char* name) const { return exists(path_ / name) ? read_json(path_ / name) : Json::object(); }

  // These files do not say how to split a text; the class does. A config without one gets the first.
  std::string tokenizer_class(const std::vector<std::string>& known) const {
    std::string name = config_.value("tokenizer_class", known[0]);
    if (name.ends_with("Fast")) name.resize(name.size() - 4);
    if (std::ranges::count(known, name) == 0) {
      fail("without a tokenizer.json, tokenizer_class must be {}, and not {}", join(known, " or "), name);
    }
    return name;
  }

  std::string spelling(const std::string& key, const char* usual) const {
    const Json token = config_.value(key, Json());
    return token.is_null() ? usual : token.is_object() ? token.at("content") : token;
  }

  // Makes the token that `key` names a special one.
  std::optional<Token> special(Parts& parts, const std::string& key, const char* usual) const {
    const auto found = std::ranges::find(parts.pieces, spelling(key, usual), &Piece::spelling);
    if (found == parts.pieces.end() || found->spelling.empty()) return std::nullopt;
    found->role = Role::special;
    return found - parts.pieces.begin();
  }

  void add_tokens(Parts& parts) const {
    const Json listed = object("added_tokens.json"), described = config_.value("added_tokens_decoder", Json::object());
    for (const auto& entry : listed.items()) piece_at(parts, entry.value()) = {entry.key(), Role::added};
    for (const auto& entry : described.items()) {
      const Json& token = entry.value();
      piece_at(parts, parse_id(entry.key())) = {.spelling = token.at("content"),
                                                .role = token.value("special", false) ? Role::special : Role::added,
                                                .lstrip = token.value("lstrip", false),
                                                .rstrip = token.value("rstrip", false)};
    }
  }

  // Each line has a token in base64 and its rank. Kimi reserves the next 256 ids for special tokens.
  std::string tiktoken() const {
    constexpr int kReserved = 256;
    tokenizer_class({"TikTokenTokenizer"});
    Parts parts = byte_level("kimi-k2").value();
    parts.model["base64"] = parts.scored = true;
    const std::string text = read_text(path_ / "tiktoken.model");
    for (const std::string_view line : lines_of(text)) {
      if (line.empty()) continue;
      const size_t space = line.find(' ');
      const Token rank = parse_id(line.substr(space + 1));
      piece_at(parts, rank) = {std::string(line.substr(0, space)), Role::ordinary, -static_cast<double>(rank)};
    }
    for (int i = 0; i < kReserved; ++i) {
      parts.pieces.push_back({sluice::format("<|reserved_token_{}|>", parts.pieces.size()), Role::special});
    }
    add_tokens(parts);
    return to_json(parts);
  }

  std::string gpt2() const {
    const bool qwen = tokenizer_class({"GPT2Tokenizer", "Qwen2Tokenizer"}) == "Qwen2Tokenizer";
    Parts parts = byte_level(qwen ? "qwen2" : "gpt-2").value();
    if (qwen) parts.normalizer = {{"type", "NFC"}};
    if (config_.value("add_prefix_space", false)) fail("add_prefix_space needs a tokenizer.json");
    const Json vocabulary = object("vocab.json");
    for (const auto& entry : vocabulary.items()) piece_at(parts, entry.value()) = {entry.key()};
    const std::string merges = read_text(path_ / "merges.txt");
    parts.merges = lines_of(merges);
    std::erase(parts.merges, "");
    add_tokens(parts);
    for (const char* key : {"eos_token", "unk_token"}) special(parts, key, "<|endoftext|>");
    special(parts, "pad_token", "");
    const std::optional<Token> first = special(parts, "bos_token", "<|endoftext|>");
    if (config_.value("add_bos_token", false)) parts.first = first;
    return to_json(parts);
  }

  std::string bert() const {
    tokenizer_class({"BertTokenizer"});
    const bool lowercase = config_.value("do_lower_case", true);
    const Json strips = config_.value("strip_accents", Json());
    Parts parts = word_piece(lowercase, strips.is_null() ? lowercase : strips.get<bool>(),
                             config_.value("tokenize_chinese_chars", true), spelling("unk_token", "[UNK]"));
    const std::string text = read_text(path_ / "vocab.txt");
    for (const std::string_view line : lines_of(text)) parts.pieces.push_back({std::string(line)});
    add_tokens(parts);
    special(parts, "unk_token", "[UNK]");
    special(parts, "pad_token", "[PAD]");
    special(parts, "mask_token", "[MASK]");
    parts.first = special(parts, "cls_token", "[CLS]");
    parts.last = special(parts, "sep_token", "[SEP]");
    return to_json(parts);
  }

  fs::path path_;
  Json config_;
};

}  // namespace

bool has_other_files(const fs::path& folder) {
  return exists(folder / "tiktoken.model") || exists(folder / "vocab.txt") ||
         (exists(folder / "vocab.json") && exists(folder / "merges.txt"));
}

std::string translate_folder(const fs::path& folder) try {
  return Folder(folder).translate();
} catch (const Error& error) {
  fail("the tokenizer in {}: {}", folder.string(), error.what());
} catch (const Json::exception& error) {
  fail("the tokenizer in {} has a malformed file: {}", folder.string(), error.what());
}

}  // namespace sluice::tokenizers
