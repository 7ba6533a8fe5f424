#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/pool.h"

namespace sluice {

// KV pages, which running sequences use and the prefix tree keeps. A page is free once neither does.
class PagePool {
 public:
  using Pages = std::span<const int>;

  explicit PagePool(int size) : pool_(size) {}

  int used() const { return used_; }
  int only_kept() const { return pool_.used() - used_; }
  int free() const { return pool_.free(); }
  int available() const { return free() + only_kept(); }
  bool in_use(int page) const { return holds_[page].users > 0; }

  // For a sequence to use. Needs free() > 0.
  int take();

  void use(Pages pages);
  void leave(Pages pages);
  void keep(Pages pages);
  void drop(Pages pages);

  // What available() would be if some sequences left their pages and another used `joining`.
  int available_if(std::span<const Pages> leaving, Pages joining);

  std::function<void(int page)> on_free;

 private:
  struct Holds {
    int users = 0;
    int keepers = 0;
  };

  void count_users(Pages pages, int change);
  void free_unheld(Pages pages);

  Pool pool_;
  std::vector<Holds> holds_;
  int used_ = 0;
};

}  // namespace sluice
