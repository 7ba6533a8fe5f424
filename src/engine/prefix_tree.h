#pragma once

#include <functional>
#include <limits>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "engine/announcer.h"
#include "engine/page_pool.h"
#include "runtime/step.h"

namespace sluice {

// What a prefix costs to keep, and to compute again.
struct PrefixCosts {
  int64_t page_bytes = 1;
  int64_t state_bytes = 0;                               // 0 if the model has no recurrent state
  int attention_span = std::numeric_limits<int>::max();  // as in StallLimit
  int step_rows = 0;       // how many rows of a prompt take as long as cutting it adds; 0 if unknown
  int shortest_spill = 1;  // tokens that are worth their copy to host memory

  bool recurrent() const { return state_bytes > 0; }
};

// The first tokens of a sequence. Those of different salts have nothing in common.
struct Prefix {
  std::string_view salt;
  std::span<const Token> tokens;
};

int common_length(std::span<const Token> a, std::span<const Token> b);

// The prefixes that have been computed, as a radix tree of tokens (Zheng et al., SGLang, arXiv 2312.07104). A node
// keeps the pages of its tokens, and may own a slot that holds the recurrent state after its last. Nodes part at any
// token, so a page can have several keepers, and on a path the deepest node's page is the one that is complete.
//
// Eviction is GreedyDual-Size (Cao and Irani, USITS 1997): a node is worth the time that it saves for each byte, on top
// of the worth of the last node evicted before its last use.
class PrefixTree {
  struct Node;

 public:
  // Valid until the tree changes.
  struct Match {
    int known = 0;           // how many of the tokens have been seen before
    int length = 0;          // how many of those need not be computed again
    std::vector<int> pages;  // of `known`
    int snapshot = kNoSlot;  // the state at `length`
    Node* node = nullptr;
  };

  PrefixTree(const PrefixCosts& costs, Pool& slots, PagePool& pages) : costs_(costs), slots_(slots), pages_(pages) {}

  Match match(const Prefix& prefix);

  // Records that a match has been used.
  void touch(const Match& match);

  // `pages` hold the prefix, which is not empty. The tree takes over `snapshot`, a slot with the state at its end.
  void insert(const Prefix& prefix, std::span<const int> pages, int snapshot);

  // Each frees one. They need a page that is only kept, and a snapshot.
  void evict_page();
  void evict_snapshot();

  void clear();

  int snapshots() const { return static_cast<int>(snapshots_.size()); }

  // Hears of a prefix that is about to go, unless a later turn of its conversation has taken its place.
  std::function<void(const Prefix&)> before_eviction;

  // Hears of the prefixes without a salt that a sequence could start after.
  Announcer announcer;

 private:
  struct Node {
    Node* parent = nullptr;
    std::string salt;  // only if it has no parent
    int begin = 0;
    std::vector<Token> tokens;
    std::vector<int> pages;
    int children = 0;
    int snapshot = kNoSlot;
    double worth = 0;
    int64_t last_use = 0;
    int hits = 0;
    bool spent = false;  // before_eviction has heard of it, or need not

    int end() const { return begin + static_cast<int>(tokens.size()); }
  };

  using Key = std::tuple<const Node*, Token, std::string>;  // parent, first token, salt
  using Rank = std::tuple<double, int64_t, Node*>;          // the lowest goes first

  static Key key_of(const Node& node) { return {node.parent, node.tokens.front(), node.salt}; }
  static Rank rank_of(Node& node) { return {node.worth, node.last_use, &node}; }

  Node* child(const Node* parent, const Prefix& prefix);
  Node& add(Node node);
  Node& split(Node& node, int position);
  void assign_pages(Node& node, std::span<const int> pages, int first_index);
  void refresh(Node& node);
  void spend_subtree(Node& node);
  void announce_eviction(Node& node);
  void drop_snapshot(Node& node);
  void trim(Node& leaf);

  // Applies `change` to a node, and keeps the queues for eviction in step.
  template <typename Change>
  void modify(Node& node, const Change& change);

  PrefixCosts costs_;
  Pool& slots_;
  PagePool& pages_;
  std::map<Key, Node> nodes_;
  std::set<Rank> leaves_, snapshots_;
  double evicted_worth_ = 0;
  int64_t uses_ = 0;
};

}  // namespace sluice
