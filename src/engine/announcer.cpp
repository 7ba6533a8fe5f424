#include "engine/announcer.h"

#include <algorithm>
#include <utility>

#include "engine/block_hashes.h"

namespace sluice {

void Announcer::hold(Holder holder, std::span<const Token> tokens) {
  if (!listener_) return;
  tokens = {tokens.begin(), std::ranges::find_if(tokens, [](Token token) { return token < 0; })};
  if (tokens.size() < kPageTokens) return;
  std::vector<uint64_t>& blocks = blocks_[holder];
  const size_t had = blocks.size();
  extend_block_hashes(blocks, tokens);
  size_t known = had;  // a block that others cover comes after no block that they lack
  for (size_t i = had; i < blocks.size(); ++i) known += holders_[blocks[i]]++ > 0 ? 1 : 0;
  if (known == blocks.size()) return;
  const std::span added = tokens.subspan(known * kPageTokens, (blocks.size() - known) * kPageTokens);
  listener_({.blocks = {blocks.begin() + known, blocks.end()},
             .parent = known > 0 ? std::optional(blocks[known - 1]) : std::nullopt,
             .tokens = {added.begin(), added.end()}});
}

void Announcer::shorten(Holder holder, int length) {
  const auto found = blocks_.find(holder);
  if (found == blocks_.end()) return;
  std::vector<uint64_t>& blocks = found->second;
  CacheEvent event{.kind = CacheEvent::Kind::removed};
  for (; std::ssize(blocks) > length / kPageTokens; blocks.pop_back()) {
    if (--holders_[blocks.back()] > 0) continue;
    holders_.erase(blocks.back());
    event.blocks.push_back(blocks.back());
  }
  if (blocks.empty()) blocks_.erase(found);
  if (!event.blocks.empty()) listener_(std::move(event));
}

void Announcer::bequeath(Holder holder, Holder heir) {
  if (blocks_.contains(heir) || !blocks_.contains(holder)) return shorten(holder, 0);
  auto handle = blocks_.extract(holder);
  handle.key() = heir;
  blocks_.insert(std::move(handle));
}

void Announcer::clear() {
  blocks_.clear();
  holders_.clear();
  if (listener_) listener_({.kind = CacheEvent::Kind::cleared});
}

}  // namespace sluice
