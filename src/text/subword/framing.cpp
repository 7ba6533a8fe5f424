#include "text/subword/framing.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/subword/component.h"

namespace sluice::subword {
namespace {

// `tokenizers`' longest_first: the longer text is cut until both fit or are level, and it keeps an odd token.
void truncate(std::array<size_t, 2>& sizes, size_t room) {
  if (sizes[0] + sizes[1] <= room) return;
  const size_t shorter = sizes[0] > sizes[1] ? 1 : 0;
  sizes[shorter] = std::min(sizes[shorter], room / 2);
  sizes[1 - shorter] = room - sizes[shorter];
}

}  // namespace

Framing::Framing(const Json& component) {
  bool framed = false;
  for (const Json& step : steps_of(component, "processors")) {
    const std::string type = type_of(step);
    if (type == "ByteLevel") continue;  // it changes offsets only
    if (std::exchange(framed, true)) unsupported("post-processor", type + " after another");
    if (type == "TemplateProcessing") {
      single_ = read_template(step, "single", 1);
      pair_ = step.value("pair", Json()).empty() ? std::vector<Part>() : read_template(step, "pair", 2);
      continue;
    }
    if (type != "BertProcessing" && type != "RobertaProcessing") unsupported("post-processor", type);
    const Token first = step.at("cls").at(1), last = step.at("sep").at(1);
    pair_ = single_ = {{.special = first}, {.text = 0}, {.special = last}};
    const int second = type == "BertProcessing" ? 1 : 0;
    if (type == "RobertaProcessing") pair_.push_back({.special = last});
    pair_.insert(pair_.end(), {{.text = 1, .type = second}, {.special = last, .type = second}});
  }
}

std::vector<Framing::Part> Framing::read_template(const Json& step, const char* key, int texts) {
  std::vector<Part> parts;
  std::array<int, 2> uses{};
  for (const Json& piece : step.at(key)) {
    const bool is_text = piece.contains("Sequence");
    const Json& fields = piece.at(is_text ? "Sequence" : "SpecialToken");
    const int type = fields.value("type_id", 0);
    if (is_text) {
      parts.push_back({.text = texts == 2 && fields.at("id") == "B" ? 1 : 0, .type = type});
      ++uses.at(parts.back().text);
      continue;
    }
    for (const Json& id : step.at("special_tokens").at(fields.at("id").get<std::string>()).at("ids")) {
      parts.push_back({.special = id, .type = type});
    }
  }
  if (uses != std::array{1, texts - 1}) unsupported("post-processor", "TemplateProcessing without each text once");
  return parts;
}

Encoding Framing::frame(std::span<const std::vector<Token>> texts, const EncodeOptions& options) const {
  const std::vector<Part>& parts = texts.size() == 1 ? single_ : pair_;
  if (parts.empty()) fail("the tokenizer has no template for a pair of texts");
  std::array<size_t, 2> sizes{texts[0].size(), texts.size() == 1 ? 0 : texts[1].size()};
  if (options.max_tokens) {
    const int64_t specials = options.add_special_tokens ? std::ssize(parts) - std::ssize(texts) : 0;
    if (*options.max_tokens < specials) {
      fail("cannot truncate to {} tokens, as the tokenizer adds {} of its own", *options.max_tokens, specials);
    }
    truncate(sizes, *options.max_tokens - specials);
  }
  Encoding encoding;
  for (const Part& part : parts) {
    if (part.text >= 0) {
      const std::span<const Token> text = texts[part.text];
      const auto kept = options.truncate_left ? text.last(sizes.at(part.text)) : text.first(sizes.at(part.text));
      encoding.tokens.insert(encoding.tokens.end(), kept.begin(), kept.end());
    } else if (options.add_special_tokens) {
      encoding.tokens.push_back(part.special);
    }
    encoding.types.resize(encoding.tokens.size(), part.type);
  }
  return encoding;
}

}  // namespace sluice::subword
