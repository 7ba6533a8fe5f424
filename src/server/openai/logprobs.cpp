#include "server/openai/logprobs.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "text/utf8.h"

namespace sluice::server {
namespace {

// JSON has no minus infinity.
float floored(float logprob) { return std::fmax(logprob, -9999.0F); }

// The likeliest tokens, then the scored one if it is not among them.
std::vector<TokenLogprob> top_and_own(const ScoredToken& scored) {
  std::vector<TokenLogprob> entries = scored.top;
  if (std::ranges::count(entries, scored.token, &TokenLogprob::token) == 0) {
    entries.push_back({scored.token, scored.logprob});
  }
  return entries;
}

}  // namespace

JsonText LogprobWriter::for_chat(std::span<const ScoredToken> tokens) const {
  JsonText content = array();
  for (const ScoredToken& scored : tokens) {
    JsonText top = array();
    for (const TokenLogprob& entry : scored.top) top.push(chat_entry(entry.token, entry.logprob));
    content.push(chat_entry(scored.token, scored.logprob).add("top_logprobs", top));
  }
  return object({{"content", content}});
}

JsonText LogprobWriter::for_completion(std::span<const Token> echoed, std::span<const ScoredToken> prompt_scores,
                                       std::span<const ScoredToken> tokens, int64_t& offset) const {
  JsonText names = array(), offsets = array(), logprobs = array(), tops = array();
  const auto write = [&](Token token, const JsonText& logprob, const JsonText& top) {
    const std::string text = name(token);
    names.push(text);
    offsets.push(offset);
    offset += static_cast<int64_t>(utf8::count(text));
    logprobs.push(logprob);
    tops.push(top);
  };
  const auto write_all = [&](std::span<const ScoredToken> all) {
    for (const ScoredToken& scored : all) write(scored.token, floored(scored.logprob), alternatives(scored));
  };
  if (!echoed.empty()) {
    write(echoed.front(), nullptr, nullptr);
    write_all(prompt_scores);
  }
  write_all(tokens);
  return object({{"text_offset", offsets}, {"token_logprobs", logprobs}, {"tokens", names}, {"top_logprobs", tops}});
}

JsonText LogprobWriter::for_prompt(std::span<const ScoredToken> prompt_scores) const {
  JsonText positions = array({nullptr});
  for (const ScoredToken& scored : prompt_scores) {
    JsonText entries = object();
    int rank = 0;
    for (const TokenLogprob& entry : top_and_own(scored)) {
      ++rank;
      entries.add(std::to_string(entry.token), object({{"logprob", floored(entry.logprob)},
                                                       {"rank", entry.token == scored.token ? scored.rank : rank},
                                                       {"decoded_token", name(entry.token)}}));
    }
    positions.push(entries);
  }
  return positions;
}

std::string LogprobWriter::name(Token token) const {
  if (!tokenizer_) return "token_id:" + std::to_string(token);
  Detokenizer detokenizer(*tokenizer_, /*skip_special_tokens=*/false);  // unlike decode, it keeps a leading space
  const std::string text = detokenizer.push(token);
  return text + detokenizer.finish();
}

// `bytes` are the token's own, so those of a character's tokens join to that character.
JsonText LogprobWriter::chat_entry(Token token, float logprob) const {
  const std::string text = name(token);
  JsonText bytes = array();
  for (const unsigned char byte : tokenizer_ ? tokenizer_->bytes(token) : std::string_view(text)) bytes.push(byte);
  return object({{"token", text}, {"logprob", floored(logprob)}, {"bytes", bytes}});
}

// Parts of characters all read as U+FFFD. The likeliest keeps the name, since lm-eval looks for the largest value.
JsonText LogprobWriter::alternatives(const ScoredToken& scored) const {
  JsonText entries = object();
  std::vector<std::string> names;
  for (const TokenLogprob& entry : top_and_own(scored)) {
    std::string text = name(entry.token);
    if (std::ranges::count(names, text) > 0) continue;
    entries.add(text, floored(entry.logprob));
    names.push_back(std::move(text));
  }
  return entries;
}

}  // namespace sluice::server
