#include "text/subword/merger.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

size_t hash_of(uint64_t left, uint64_t right) { return (left << 24 | right) * 0x9E3779B97F4A7C15 >> 32; }

}  // namespace

Merger::Merger(const Vocabulary& vocabulary, std::span<const Merge> merges, bool ignore_merges)
    : vocabulary_(&vocabulary),
      slots_(std::bit_ceil(merges.size() * 3 / 2 + 1)),
      may_merge_(slots_.size() * 4),
      ignore_merges_(ignore_merges),
      merges_to_itself_(vocabulary.size()) {
  const bool by_character = vocabulary.alphabet() == Alphabet::sentence_piece;
  for (const Merge& merge : merges) {
    slots_[slot_of(merge.left, merge.right)] = merge;
    may_merge_[hash_of(merge.left, merge.right) & (may_merge_.size() - 1)] = true;
    if (by_character && vocabulary.bytes(merge.right).starts_with(' ') && !vocabulary.bytes(merge.left).empty()) {
      joins_space_[static_cast<uint8_t>(vocabulary.bytes(merge.left).back())] = true;
    }
  }
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = vocabulary.find(std::string(1, static_cast<char>(byte))).value_or(-1);
  }
}

bool Merger::has_every_byte() const { return std::count(byte_tokens_.begin(), byte_tokens_.end(), -1) == 0; }

size_t Merger::slot_of(Token left, Token right) const {
  const size_t mask = slots_.size() - 1;
  for (size_t at = hash_of(left, right) >> 2;; ++at) {
    const Merge& slot = slots_[at & mask];
    if (slot.rank == kNoRank || (slot.left == left && slot.right == right)) return at & mask;
  }
}

const Merger::Merge* Merger::find(Token left, Token right) const {
  if (!may_merge_[hash_of(left, right) & (may_merge_.size() - 1)]) return nullptr;
  const Merge& slot = slots_[slot_of(left, right)];
  return slot.rank == kNoRank ? nullptr : &slot;
}

OnPiece Merger::encoder(std::vector<Token>& tokens) const {
  const bool cuts = vocabulary_->alphabet() == Alphabet::sentence_piece && !ignore_merges_;
  return [this, &tokens, cuts, scratch = Scratch()](std::string_view text) mutable {
    // SentencePiece passes whole texts. They fall into words at the spaces that no merge can cross.
    for (size_t space = 0; cuts && (space = text.find(' ', space + 1)) != std::string_view::npos;) {
      if (joins_space_[static_cast<uint8_t>(text[space - 1])]) continue;
      encode(text.substr(0, space), scratch, tokens);
      text.remove_prefix(std::exchange(space, 0));
    }
    encode(text, scratch, tokens);
  };
}

void Merger::encode(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const {
  const std::optional<Token> whole = vocabulary_->find(word);
  if (whole && (ignore_merges_ || merges_to_itself_[*whole].load(std::memory_order_relaxed))) {
    tokens.push_back(*whole);
    return;
  }
  // A short text repeats too little to pay for the table.
  constexpr size_t kSeenWords = 1 << 13;
  const size_t start = tokens.size(), hash = std::hash<std::string_view>{}(word);
  if (scratch.seen.empty() && start >= kSeenWords / 8) scratch.seen.resize(kSeenWords);
  Scratch::Seen unkept;
  Scratch::Seen& seen = scratch.seen.empty() ? unkept : scratch.seen[hash % kSeenWords];
  if (seen.hash == hash && spells(std::span(tokens).subspan(seen.first, seen.count), word)) {
    tokens.resize(start + seen.count);
    std::copy_n(&tokens[seen.first], seen.count, &tokens[start]);
    return;
  }
  merge(word, scratch, tokens);
  seen = {hash, static_cast<uint32_t>(start), static_cast<uint32_t>(tokens.size() - start)};
  if (whole && tokens.size() > start && tokens[start] == *whole) {
    merges_to_itself_[*whole].store(true, std::memory_order_relaxed);
  }
}

bool Merger::spells(std::span<const Token> tokens, std::string_view word) const {
  for (const Token token : tokens) {
    const std::string_view bytes = vocabulary_->bytes(token);
    if (!word.starts_with(bytes)) return false;
    word.remove_prefix(bytes.size());
  }
  return word.empty();
}

void Merger::merge(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const {
  constexpr int64_t kLongestWord = 4 << 20;  // merging takes some 40 bytes for each
  if (std::ssize(word) > kLongestWord)
    fail("the tokenizer cannot split a run of more than {}", human_bytes(kLongestWord));
  auto& symbols = scratch.symbols;
  auto& queue = scratch.queue;
  symbols.clear();
  int32_t end = 0;
  const bool by_character = vocabulary_->alphabet() == Alphabet::sentence_piece;
  for (size_t size = 1; !word.empty(); word.remove_prefix(std::exchange(size, 1))) {
    Token token = byte_tokens_[static_cast<uint8_t>(word[0])];
    if (by_character && !utf8::is_ascii(word[0])) {
      const std::string_view character = word.substr(0, utf8::first(word).size);
      if (const std::optional<Token> whole = vocabulary_->find(character)) {
        token = *whole;
        size = character.size();
      }
    }
    if (token >= 0) {
      symbols.push_back({token, end - 1, end + 1, kNoRank, 0});
      ++end;
    }
  }

  // A heap pays only in a long word.
  constexpr int32_t kLongestScanned = 48;
  const bool queues = end > kLongestScanned;
  const auto rank_pair = [&](int32_t at) {
    Scratch::Symbol& symbol = symbols[at];
    const Merge* merge = symbol.next == end ? nullptr : find(symbol.token, symbols[symbol.next].token);
    symbol.rank = merge == nullptr ? kNoRank : merge->rank;
    if (merge == nullptr) return;
    symbol.joined = merge->joined;
    if (!queues) return;
    queue.push_back(uint64_t{symbol.rank} << 32 | at);
    std::push_heap(queue.begin(), queue.end(), std::greater{});
  };
  const auto next_pair = [&] {
    uint64_t best = UINT64_MAX;
    for (int32_t at = 0; !queues && at < end; ++at) best = std::min(best, uint64_t{symbols[at].rank} << 32 | at);
    while (!queue.empty() && best == UINT64_MAX) {
      std::pop_heap(queue.begin(), queue.end(), std::greater{});
      // One of the pair may have merged since.
      if (symbols[static_cast<int32_t>(queue.back())].rank == queue.back() >> 32) best = queue.back();
      queue.pop_back();
    }
    return best >> 32 == kNoRank ? -1 : static_cast<int32_t>(best);
  };
  for (int32_t at = 0; at < end; ++at) rank_pair(at);

  for (int32_t at = next_pair(); at >= 0; at = next_pair()) {
    Scratch::Symbol& symbol = symbols[at];
    symbol.token = symbol.joined;
    symbols[symbol.next].rank = kNoRank;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next != end) symbols[symbol.next].previous = at;
    rank_pair(at);
    if (symbol.previous >= 0) rank_pair(symbol.previous);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) tokens.push_back(symbols[at].token);
}

std::vector<Merger::Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const double> scores) {
  std::vector<Token> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Token token) { return scores[token]; });
  const bool by_character = vocabulary.alphabet() == Alphabet::sentence_piece;
  std::vector<Merger::Merge> merges;
  uint32_t rank = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    if (i > 0 && scores[order[i]] != scores[order[i - 1]]) ++rank;
    const std::string_view bytes = vocabulary.bytes(order[i]);
    if (vocabulary.find(bytes) != order[i]) continue;
    for (size_t cut = 1; cut < bytes.size(); ++cut) {
      if (by_character && utf8::is_continuation(bytes[cut])) continue;
      const std::optional<Token> left = vocabulary.find(bytes.substr(0, cut));
      const std::optional<Token> right = left ? vocabulary.find(bytes.substr(cut)) : std::nullopt;
      if (left && right) merges.push_back({*left, *right, order[i], rank});
    }
  }
  return merges;
}

}  // namespace sluice::subword
