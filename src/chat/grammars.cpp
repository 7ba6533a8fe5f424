#include "chat/grammars.h"

#include <utility>

#include "base/error.h"
#include "chat/answer_format.h"
#include "chat/reply_format.h"

namespace sluice::chat {
namespace {

constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr size_t kMaxSourceBytes = 256 << 10;

const ReplyFormat& format_of(const Prompt& prompt) {
  static const ReplyFormat plain_text;
  return prompt.format ? *prompt.format : plain_text;
}

std::string field_of(const GenerationOptions& options) { return options.output ? options.output->field : "tools"; }

// All that answer_format reads. Empty if no grammar is needed.
std::string key_of(const ReplyFormat& reply, const GenerationOptions& options) {
  std::string key;
  const auto add = [&](std::string_view part) { key += sluice::format("{}:{}", part.size(), part); };
  if (const auto& output = options.output) {
    add(sluice::format("{} {}", static_cast<int>(output->kind), output->single_line));
    add(output->source);
  }
  if (reply.calls && (options.output || reply.has_call_grammar())) {
    add(sluice::format("{} {} {}", reply.has_call_grammar(), reply.must_call, reply.one_call));
    add(reply.calls->frame.after_name);
    add(reply.calls->frame.before_name);
    for (const Tool& tool : reply.tools) {
      add(tool.name);
      add(tool.strict ? "strict" : "");
      add(tool.strict || reply.must_call ? tool.parameters : "");
    }
  }
  if (key.size() > kMaxSourceBytes) {
    reject(field_of(options), "{} is too large to enforce: the limit is {}", field_of(options),
           human_bytes(kMaxSourceBytes));
  }
  return key;
}

}  // namespace

bool Grammars::find(const Prompt& prompt, GenerationOptions& options) {
  const std::string key = key_of(format_of(prompt), options);
  if (key.empty()) return true;
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return false;
  recent_.splice(recent_.begin(), recent_, found->second);
  options.grammar = found->second->grammar;
  return true;
}

void Grammars::compile(const Prompt& prompt, GenerationOptions& options) {
  if (find(prompt, options)) return;
  const std::string field = field_of(options);
  const std::string format = answer_format(format_of(prompt), options.output);
  grammar::Compiler& ready = compiler(field);
  try {
    options.grammar = ready.compile(format);
  } catch (const Error& error) {
    reject(field, "{} cannot be used: {}", field, error.what());
  }
  // XGrammar's count leaves out the overhead of its many small tables.
  constexpr int64_t kOverhead = 64 << 10;
  std::string key = key_of(format_of(prompt), options);
  const int64_t bytes = grammar::memory_bytes(*options.grammar) + std::ssize(key) + kOverhead;
  keep({std::move(key), options.grammar, bytes});
}

// A special token would vanish from the text, so no grammar may produce one, unless calls are made of it.
grammar::Compiler& Grammars::compiler(const std::string& field) {
  const Tokenizer& tokenizer = text_.tokenizer(field);
  const std::lock_guard lock(building_);
  if (compiler_) return *compiler_;
  std::vector<std::string> vocabulary(vocab_size_);
  for (Token token = 0; token < vocab_size_; ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    if (!tokenizer.is_special(token) || is_call_markup(bytes)) vocabulary[token] = bytes;
  }
  return compiler_.emplace(vocabulary);
}

void Grammars::keep(Entry entry) {
  const std::lock_guard lock(mutex_);
  if (by_key_.contains(entry.key)) return;
  bytes_ += entry.bytes;
  recent_.push_front(std::move(entry));
  by_key_[recent_.front().key] = recent_.begin();
  for (; bytes_ > kCacheBytes; recent_.pop_back()) {
    bytes_ -= recent_.back().bytes;
    by_key_.erase(recent_.back().key);
  }
}

}  // namespace sluice::chat
