#include "engine/prefix_tree.h"

#include <algorithm>
#include <utility>

namespace sluice {

int common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

template <typename Change>
void PrefixTree::modify(Node& node, const Change& change) {
  leaves_.erase(rank_of(node));
  snapshots_.erase(rank_of(node));
  change();
  if (node.children == 0 && !node.tokens.empty()) leaves_.insert(rank_of(node));
  if (node.snapshot != kNoSlot) snapshots_.insert(rank_of(node));
}

PrefixTree::Match PrefixTree::match(const Prefix& prefix) {
  Match match;
  for (Node* node = child(nullptr, prefix); node != nullptr; node = child(node, prefix)) {
    match.known += common_length(node->tokens, prefix.tokens.subspan(node->begin));
    if (!costs_.recurrent() || (match.known == node->end() && node->snapshot != kNoSlot)) {
      match.length = match.known;
      match.snapshot = node->snapshot;
      match.node = node;
    }
    match.pages.resize(node->begin / kPageTokens);
    match.pages.insert(match.pages.end(), node->pages.begin(), node->pages.end());
    if (match.known < node->end()) break;
  }
  match.pages.resize(ceil_div(match.known, kPageTokens));
  return match;
}

// The first request to resume from a snapshot is taken for the next turn of a conversation, which will leave snapshots
// of its own. A second shows it to be a shared head.
void PrefixTree::touch(const Match& match) {
  if (match.node == nullptr) return;
  refresh(*match.node);
  if (!costs_.recurrent() || ++match.node->hits > 1) return;
  spend_subtree(*match.node);
  for (Node* above = match.node->parent; above != nullptr; above = above->parent) above->spent |= above->hits < 2;
}

void PrefixTree::insert(const Prefix& prefix, std::span<const int> pages, int snapshot) {
  Node* last = nullptr;
  while (Node* next = child(last, prefix)) {
    const int position = next->begin + common_length(next->tokens, prefix.tokens.subspan(next->begin));
    last = position < next->end() ? &split(*next, position) : next;
    assign_pages(*last, pages, 0);  // which frees what has been computed twice
  }

  const int known = last == nullptr ? 0 : last->end();
  const std::span rest = prefix.tokens.subspan(known);
  if (!rest.empty()) {
    if (last != nullptr && last->children == 0 && last->snapshot == kNoSlot) {
      last->tokens.insert(last->tokens.end(), rest.begin(), rest.end());
    } else {
      if (last != nullptr) modify(*last, [&] { ++last->children; });
      last = &add({last, std::string(last == nullptr ? prefix.salt : ""), known, {rest.begin(), rest.end()}});
    }
    assign_pages(*last, pages, 0);
  }
  if (snapshot != kNoSlot) {
    drop_snapshot(*last);
    last->snapshot = snapshot;
  }
  if (prefix.salt.empty() && (!costs_.recurrent() || snapshot != kNoSlot)) announcer.hold(last, prefix.tokens);
  refresh(*last);
}

void PrefixTree::evict_page() {
  while (pages_.free() == 0) {
    // A leaf that ends in a running sequence's page goes only if that is the way to the pages above it.
    const auto idle = std::ranges::find_if(
        leaves_, [&](const Rank& rank) { return !pages_.in_use(std::get<Node*>(rank)->pages.back()); });
    Node& leaf = *std::get<Node*>(idle == leaves_.end() ? *leaves_.begin() : *idle);
    evicted_worth_ = std::max(evicted_worth_, leaf.worth);
    announce_eviction(leaf);
    trim(leaf);
  }
}

void PrefixTree::evict_snapshot() {
  Node& node = *std::get<Node*>(*snapshots_.begin());
  evicted_worth_ = std::max(evicted_worth_, node.worth);
  announce_eviction(node);
  drop_snapshot(node);
}

void PrefixTree::clear() {
  announcer.clear();
  for (auto& [key, node] : nodes_) {
    drop_snapshot(node);
    pages_.drop(node.pages);
  }
  leaves_.clear();
  nodes_.clear();
}

// The node that continues `parent` with the prefix's next token.
PrefixTree::Node* PrefixTree::child(const Node* parent, const Prefix& prefix) {
  const size_t position = parent == nullptr ? 0 : parent->end();
  if (position == prefix.tokens.size()) return nullptr;
  const auto found = nodes_.find({parent, prefix.tokens[position], std::string(parent == nullptr ? prefix.salt : "")});
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixTree::Node& PrefixTree::add(Node node) {
  Key key = key_of(node);
  return nodes_.emplace(std::move(key), std::move(node)).first->second;
}

// Gives the tokens before `position` to a new parent, which has no pages yet.
PrefixTree::Node& PrefixTree::split(Node& node, int position) {
  auto handle = nodes_.extract(key_of(node));
  const auto middle = node.tokens.begin() + (position - node.begin);
  Node& head = add({.parent = node.parent,
                    .salt = std::exchange(node.salt, {}),
                    .begin = node.begin,
                    .tokens = {node.tokens.begin(), middle},
                    .children = 1,
                    .worth = costs_.recurrent() ? 0 : node.worth,
                    .last_use = node.last_use});
  node.parent = &head;
  node.tokens = std::vector(middle, node.tokens.end());
  node.begin = position;
  assign_pages(node, node.pages, head.begin / kPageTokens);
  handle.key() = key_of(node);
  nodes_.insert(std::move(handle));
  return head;
}

// `pages` are part of a page table, from `first_index` on.
void PrefixTree::assign_pages(Node& node, std::span<const int> pages, int first_index) {
  std::vector<int> own(pages.begin() + (node.begin / kPageTokens - first_index),
                       pages.begin() + (ceil_div(node.end(), kPageTokens) - first_index));
  pages_.keep(own);
  pages_.drop(std::exchange(node.pages, std::move(own)));
}

// With recurrent state, pages save no time unless they lead to a snapshot. They still show where prompts branch.
void PrefixTree::refresh(Node& node) {
  const double tokens = node.end();
  const double saved = tokens * (1 + tokens / 2 / costs_.attention_span);
  const int64_t bytes = costs_.state_bytes + ceil_div(node.end(), kPageTokens) * costs_.page_bytes;
  const bool saves = !costs_.recurrent() || node.snapshot != kNoSlot;
  modify(node, [&] {
    node.worth = saves ? evicted_worth_ + saved / static_cast<double>(std::max<int64_t>(bytes, 1)) : 0;
    node.last_use = ++uses_;
  });
  node.spent = false;
}

void PrefixTree::spend_subtree(Node& node) {
  for (std::vector<Node*> pending{&node}; !pending.empty();) {
    Node* next = pending.back();
    pending.pop_back();
    next->spent |= next->hits < 2;
    auto below = nodes_.lower_bound({next, std::numeric_limits<Token>::min(), ""});
    for (int i = 0; i < next->children; ++i, ++below) pending.push_back(&below->second);
  }
}

void PrefixTree::announce_eviction(Node& node) {
  if (!before_eviction || std::exchange(node.spent, true) || node.end() < costs_.shortest_spill) return;
  if (costs_.recurrent() && node.snapshot == kNoSlot) return;
  std::vector<Token> tokens(node.end());
  const Node* root = &node;
  for (const Node* above = &node; above != nullptr; above = above->parent) {
    std::ranges::copy(above->tokens, tokens.begin() + above->begin);
    root = above;
  }
  before_eviction({root->salt, tokens});
}

void PrefixTree::drop_snapshot(Node& node) {
  if (node.snapshot == kNoSlot) return;
  announcer.shorten(&node, 0);
  modify(node, [&] {
    slots_.give_back(std::exchange(node.snapshot, kNoSlot));
    node.worth = 0;
  });
}

// Takes a leaf's last page away, and the leaf itself if that was its only one.
void PrefixTree::trim(Node& leaf) {
  const Key key = key_of(leaf);
  drop_snapshot(leaf);
  pages_.drop(std::span(leaf.pages).last(1));
  leaf.pages.pop_back();
  modify(leaf, [&] { leaf.tokens.resize(std::max(0, (leaf.end() - 1) / kPageTokens * kPageTokens - leaf.begin)); });
  announcer.shorten(&leaf, leaf.end());
  if (!leaf.tokens.empty()) return;
  announcer.bequeath(&leaf, leaf.parent);
  if (Node* parent = leaf.parent) modify(*parent, [&] { --parent->children; });
  nodes_.erase(key);
}

}  // namespace sluice
