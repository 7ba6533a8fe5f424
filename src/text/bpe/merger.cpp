#include "text/bpe/merger.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "text/utf8.h"

namespace sluice::bpe {

Merger::Merger(const Vocabulary& vocabulary, std::vector<Merge> merges, bool ignore_merges)
    : vocabulary_(&vocabulary),
      merges_(std::move(merges)),
      slots_(std::bit_ceil(merges_.size() * 2 + 1)),
      ignore_merges_(ignore_merges),
      merges_to_itself_(vocabulary.size()) {
  for (uint32_t rank = 0; rank < merges_.size(); ++rank) {
    const Merge& merge = merges_[rank];
    slots_[slot_of(merge.left, merge.right)] = {merge.left, merge.right, rank};
  }
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = vocabulary.find(std::string(1, static_cast<char>(byte))).value_or(-1);
  }
}

bool Merger::has_every_byte() const { return std::count(byte_tokens_.begin(), byte_tokens_.end(), -1) == 0; }

size_t Merger::slot_of(Token left, Token right) const {
  const size_t mask = slots_.size() - 1;
  for (size_t at = random_bits(left, right);; ++at) {
    const Slot& slot = slots_[at & mask];
    if (slot.rank == kNoRank || (slot.left == left && slot.right == right)) return at & mask;
  }
}

void Merger::encode(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const {
  const std::optional<Token> whole = vocabulary_->find(word);
  if (whole && (ignore_merges_ || merges_to_itself_[*whole].load(std::memory_order_relaxed))) {
    tokens.push_back(*whole);
    return;
  }
  const size_t start = tokens.size();
  merge(word, scratch, tokens);
  if (whole && tokens.size() > start && tokens[start] == *whole) {
    merges_to_itself_[*whole].store(true, std::memory_order_relaxed);
  }
}

void Merger::merge(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const {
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
      symbols.push_back({token, end - 1, end + 1, kNoRank});
      ++end;
    }
  }

  const auto rank_pair = [&](int32_t at) {
    Scratch::Symbol& symbol = symbols[at];
    symbol.rank = symbol.next == end ? kNoRank : slots_[slot_of(symbol.token, symbols[symbol.next].token)].rank;
    if (symbol.rank == kNoRank) return;
    queue.push_back(uint64_t{symbol.rank} << 32 | at);
    std::push_heap(queue.begin(), queue.end(), std::greater{});
  };
  for (int32_t at = 0; at < end; ++at) rank_pair(at);

  while (!queue.empty()) {
    std::pop_heap(queue.begin(), queue.end(), std::greater{});
    const auto at = static_cast<int32_t>(queue.back());
    const auto rank = static_cast<uint32_t>(queue.back() >> 32);
    queue.pop_back();
    Scratch::Symbol& symbol = symbols[at];
    if (symbol.rank != rank) continue;  // one of the pair has merged since
    symbol.token = merges_[rank].joined;
    symbols[symbol.next].rank = kNoRank;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next != end) symbols[symbol.next].previous = at;
    rank_pair(at);
    if (symbol.previous >= 0) rank_pair(symbol.previous);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) tokens.push_back(symbols[at].token);
}

}  // namespace sluice::bpe
