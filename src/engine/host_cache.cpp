#include "engine/host_cache.h"

namespace sluice {

HostCache::HostCache(const Capacity& capacity, const PrefixCosts& costs, CopyQueue& copies)
    : capacity_(capacity),
      costs_(costs),
      copies_(copies),
      slots_(capacity.host_slots),
      pages_(capacity.host_pages),
      tree_(costs, slots_, pages_) {}

void HostCache::keep(const Prefix& prefix, const PrefixTree::Match& device) {
  if (std::ssize(device.pages) > capacity_.host_pages || (costs_.recurrent() && capacity_.host_slots == 0)) return;
  const PrefixTree::Match here = tree_.match(prefix);
  if (here.length == std::ssize(prefix.tokens)) return;

  const bool has_pages = here.known == std::ssize(prefix.tokens);
  std::vector<int> pages = here.pages;
  if (!has_pages) pages.resize(here.known / kPageTokens);
  pages_.use(pages);
  while (pages.size() < device.pages.size()) {
    if (pages_.free() == 0) tree_.evict_page();
    const int page = pages_.take();
    copies_.page(device.pages[pages.size()], capacity_.pages + page);
    pages.push_back(page);
  }
  int snapshot = kNoSlot;
  if (costs_.recurrent()) {
    if (slots_.free() == 0) tree_.evict_snapshot();
    snapshot = slots_.take();
    copies_.state(device.snapshot, capacity_.slots + snapshot);
  }
  tree_.insert(prefix, pages, snapshot);
  pages_.leave(pages);
}

int HostCache::restore(const Prefix& prefix, int length, std::span<const int> pages, int slot) {
  const PrefixTree::Match match = tree_.match(prefix);
  if (match.length - length <= kPageTokens) return 0;
  for (int index = length / kPageTokens; index < ceil_div(match.length, kPageTokens); ++index) {
    copies_.page(capacity_.pages + match.pages[index], pages[index]);
  }
  if (match.snapshot != kNoSlot) copies_.state(capacity_.slots + match.snapshot, slot);
  return match.length;
}

}  // namespace sluice
