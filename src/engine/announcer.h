#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/step.h"

namespace sluice {

// A change in what the prefix cache can serve, for routers. A block is a whole page of tokens, and its hash stands for
// all tokens up to its end.
struct CacheEvent {
  enum class Kind { stored, removed, cleared };

  Kind kind = Kind::stored;
  int replica = 0;
  bool spilled = false;  // to host memory
  std::vector<uint64_t> blocks;
  // Only of blocks that are stored, which follow one another.
  std::optional<uint64_t> parent;
  std::vector<Token> tokens;
};

// Runs on an engine's thread, so it must only hand the event on, and must not throw.
using CacheListener = std::function<void(CacheEvent)>;

// Turns the prefixes that can be served into events. Each has a holder, and a block lasts while any holder covers it.
class Announcer {
 public:
  using Holder = const void*;

  // Without a listener it does nothing.
  explicit Announcer(CacheListener listener = {}) : listener_(std::move(listener)) {}

  // What the holder had is the start of `tokens`. Those from an image on are left out, as no router could name them.
  void hold(Holder holder, std::span<const Token> tokens);

  // The holder keeps only its first `length` tokens.
  void shorten(Holder holder, int length);

  // The holder goes. `heir` holds its tokens from now on, if it holds none already.
  void bequeath(Holder holder, Holder heir);

  void clear();

 private:
  CacheListener listener_;
  std::unordered_map<Holder, std::vector<uint64_t>> blocks_;
  std::unordered_map<uint64_t, int> holders_;  // how many cover each block
};

}  // namespace sluice
