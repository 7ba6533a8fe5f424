#include "engine/page_pool.h"

namespace sluice {

int PagePool::take() {
  const int page = pool_.take();
  if (page == std::ssize(holds_)) holds_.emplace_back();
  use({&page, 1});
  return page;
}

void PagePool::use(Pages pages) { count_users(pages, 1); }

void PagePool::leave(Pages pages) {
  count_users(pages, -1);
  free_unheld(pages);
}

void PagePool::keep(Pages pages) {
  for (const int page : pages) ++holds_[page].keepers;
}

void PagePool::drop(Pages pages) {
  for (const int page : pages) --holds_[page].keepers;
  free_unheld(pages);
}

int PagePool::available_if(std::span<const Pages> leaving, Pages joining) {
  const auto shift = [&](int direction) {
    for (const Pages pages : leaving) count_users(pages, -direction);
    count_users(joining, direction);
  };
  shift(1);
  const int result = available();
  shift(-1);
  return result;
}

void PagePool::count_users(Pages pages, int change) {
  for (const int page : pages) {
    used_ -= in_use(page) ? 1 : 0;
    holds_[page].users += change;
    used_ += in_use(page) ? 1 : 0;
  }
}

void PagePool::free_unheld(Pages pages) {
  for (const int page : pages) {
    if (holds_[page].users + holds_[page].keepers > 0) continue;
    pool_.give_back(page);
    if (on_free) on_free(page);
  }
}

}  // namespace sluice
