#pragma once

#include <span>
#include <vector>

#include "engine/prefix_tree.h"
#include "runtime/backend.h"

namespace sluice {

// The copies that the next step begins with. Eviction may hand a sequence the very slot or page that it was to get a
// copy of.
struct CopyQueue {
  std::vector<Step::Copy> states, pages, window_pages;

  void state(int from, int to) {
    if (from != to) states.push_back({from, to});
  }

  void page(int from, int to) {
    if (from != to) pages.push_back({from, to});
  }

  void window_page(int from, int to) {
    if (from != to) window_pages.push_back({from, to});
  }
};

// Prefixes that the device has evicted, in a second tree whose pages and slots lie in host memory. A prefix stays here
// when it goes back, so the next turn of a conversation spills only the pages that it has added.
class HostCache {
 public:
  HostCache(const Capacity& capacity, const PrefixCosts& costs, CopyQueue& copies);

  // Copies what is lacking of a prefix that `device` holds whole, unless it could never fit.
  void keep(const Prefix& prefix, const PrefixTree::Match& device);

  // Shields the prefix's match from the evictions that make room for it on the device.
  void touch(const Prefix& prefix) { tree_.touch(tree_.match(prefix)); }

  // If much more of the prefix is here than the `length` that the device has, copies the rest into a sequence's pages
  // and slot, and returns where it can start. Otherwise 0.
  int restore(const Prefix& prefix, int length, std::span<const int> pages, int slot);

  void announce_to(CacheListener listener) { tree_.announcer = Announcer(std::move(listener)); }
  void clear() { tree_.clear(); }
  int64_t bytes() const { return pages_.only_kept() * costs_.page_bytes + slots_.used() * costs_.state_bytes; }

 private:
  Capacity capacity_;
  PrefixCosts costs_;
  CopyQueue& copies_;
  Pool slots_;
  PagePool pages_;
  PrefixTree tree_;
};

}  // namespace sluice
