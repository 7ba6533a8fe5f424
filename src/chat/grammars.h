#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "chat/generation_options.h"
#include "chat/text_model.h"
#include "text/grammar/grammar.h"

namespace sluice::chat {

// Compiles the grammars that replies must follow, and keeps the most recent. Safe to share between threads.
class Grammars {
 public:
  // Does no work: the tables of the vocabulary are built with the first grammar.
  Grammars(const TextModel& text, int vocab_size) : text_(text), vocab_size_(vocab_size) {}

  // Sets `options.grammar` if the replies to `prompt` need one. find() is quick, and returns false if only compile()
  // can. Both throw BadRequest.
  bool find(const Prompt& prompt, GenerationOptions& options);
  void compile(const Prompt& prompt, GenerationOptions& options);

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const grammar::Grammar> grammar;
    int64_t bytes;
  };

  grammar::Compiler& compiler(const std::string& field);
  void keep(Entry entry);

  const TextModel& text_;
  int vocab_size_;
  std::mutex building_;
  std::optional<grammar::Compiler> compiler_;

  std::mutex mutex_;
  std::list<Entry> recent_;  // the latest first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
  int64_t bytes_ = 0;
};

}  // namespace sluice::chat
