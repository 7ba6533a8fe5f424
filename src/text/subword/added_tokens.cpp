#include "text/subword/added_tokens.h"

#include <algorithm>

#include "text/subword/unicode.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

uint64_t edge(uint64_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(utf8::last(before).code)) ||
         (!after.empty() && is_word_character(utf8::first(after).code));
}

}  // namespace

void AddedTokens::add(std::string_view content, const Entry& entry) {
  if (content.empty()) return;
  starts_token_[static_cast<uint8_t>(content[0])] = true;
  uint32_t node = 0;
  for (const char byte : content) node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  entries_[node] = entry;
}

AddedTokens::Match AddedTokens::longest_at_start(std::string_view text) const {
  Match longest;
  uint32_t node = 0;
  for (size_t size = 1; size <= text.size(); ++size) {
    const auto child = children_.find(edge(node, text[size - 1]));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto entry = entries_.find(node); entry != entries_.end()) longest = {&entry->second, size};
  }
  return longest;
}

void AddedTokens::split(std::string_view text, std::vector<Token>& tokens,
                        const std::function<void(std::string_view)>& on_text) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    at = std::find_if(text.begin() + at, text.end(), [this](uint8_t byte) { return starts_token_[byte]; }) -
         text.begin();
    const Match match = longest_at_start(text.substr(at));
    if (match.entry == nullptr) {
      ++at;
      continue;
    }
    const size_t start = at;
    at += match.size;
    if (match.entry->single_word && touches_word(text.substr(0, start), text.substr(at))) continue;
    std::string_view before = text.substr(done, start - std::min(start, done));
    if (match.entry->lstrip) before = utf8::strip_right(before, utf8::is_white_space);
    if (!before.empty()) on_text(before);
    tokens.push_back(match.entry->id);
    done = match.entry->rstrip
               ? text.size() - utf8::strip_left(text.substr(std::max(at, done)), utf8::is_white_space).size()
               : at;
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace sluice::subword
