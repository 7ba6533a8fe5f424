#include "engine/window_pages.h"

#include <limits>

namespace sluice {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

}  // namespace

int WindowPages::resumable(std::span<const int> pages, int length) const {
  if (window_ == 0) return length;
  for (int index = ceil_div(length, kPageTokens) - 1; index >= first_index(length); --index) {
    if (twin_of(pages[index]) == kNone) length = index * kPageTokens;
  }
  return length;
}

int WindowPages::left(const Sequence& sequence, std::span<Sequence* const> leaving) const {
  if (window_ == 0) return kUnlimited;
  int count = unclaimed() - claim(sequence.pages_needed());
  for (const Sequence* other : leaving) count += claim(std::ssize(other->pages));
  return count;
}

std::optional<int> WindowPages::resume(Sequence& sequence, std::span<const int> pages, int length) {
  if (window_ == 0) return std::nullopt;
  claimed_ += claim(sequence.pages_needed());
  sequence.window_begin = first_index(length);
  for (int& index = sequence.window_end = sequence.window_begin; index < length / kPageTokens; ++index) {
    idle_.erase(rank_of(pages[index]));
    ++twins_[pages[index]].users;
  }
  if (length % kPageTokens == 0) return std::nullopt;
  return twin_of(pages[sequence.window_end]);
}

bool WindowPages::grow(const Sequence& sequence, int spare) {
  if (window_ == 0 || std::ssize(sequence.pages) >= span(window_)) return true;
  if (unclaimed() <= spare) return false;
  ++claimed_;
  return true;
}

void WindowPages::extend(Sequence& sequence) {
  for (int& index = sequence.window_end; window_ > 0 && index < ceil_div(sequence.position, kPageTokens); ++index) {
    if (pool_.free() == 0) forget(std::get<int>(*idle_.begin()));
    const int page = sequence.pages[index];
    if (page >= std::ssize(twins_)) twins_.resize(page + 1);
    twins_[page] = {.page = pool_.take(), .users = 1};
  }
}

void WindowPages::slide(Sequence& sequence) {
  if (window_ > 0) leave(sequence, first_index(sequence.position - sequence.unsettled));
}

void WindowPages::release(Sequence& sequence) {
  if (window_ == 0) return;
  claimed_ -= claim(std::ssize(sequence.pages));
  sequence.landmarks.push_back(sequence.position);
  leave(sequence, sequence.window_end);
}

void WindowPages::forget(int page) {
  if (page >= std::ssize(twins_) || twin_of(page) == kNone) return;
  idle_.erase(rank_of(page));
  pool_.give_back(twin_of(page));
  twins_[page] = {};
}

// Each sequence may begin a page more than its rows fill. A claim has room for a page's worth of rows.
int WindowPages::prompt_rows(int running) const {
  if (window_ == 0) return kUnlimited;
  const int64_t pages = pool_.free() + std::ssize(idle_) - running;
  return static_cast<int>(std::clamp<int64_t>(pages * kPageTokens, kPageTokens, kUnlimited));
}

// A twin that is in no landmark's window goes before any that is. Prompts that change just before one count too.
void WindowPages::leave(Sequence& sequence, int end) {
  for (int& index = sequence.window_begin; index < end; ++index) {
    const int page = sequence.pages[index];
    Twin& twin = twins_[page];
    twin.at_landmark |= std::ranges::any_of(sequence.landmarks, [&](int position) {
      return index >= first_index(position - kPageTokens) && index * kPageTokens < position;
    });
    if (--twin.users > 0) continue;
    twin.left_at = ++departures_;
    idle_.insert(rank_of(page));
    if (!keeps_) forget(page);
  }
}

}  // namespace sluice
