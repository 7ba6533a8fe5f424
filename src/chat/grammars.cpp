#include "chat/grammars.h"

#include <unistd.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "chat/answer_format.h"
#include "chat/reply_format.h"

namespace sluice::chat {
namespace {

constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr size_t kMaxSourceBytes = 256 << 10;

// On a core that it shares with the engine, a compilation gets a tenth of the time.
constexpr int kNiceness = 10;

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
    add(reply.calls->names.front());
    add(reply.calls->frame.after_name);
    for (const Tool& tool : reply.tools) {
      add(tool.name);
      add(tool.strict ? "strict" : "");
      add(tool.strict || reply.must_call ? tool.parameters : "");
    }
  }
  if (!key.empty() && reply.has_headers()) add("headers");
  if (key.size() > kMaxSourceBytes) {
    reject(field_of(options), "{} is too large to enforce: the limit is {}", field_of(options),
           human_bytes(kMaxSourceBytes));
  }
  return key;
}

// A special token would vanish from the text, so no grammar may produce one, unless calls are made of it.
std::vector<std::string> vocabulary_of(const Tokenizer& tokenizer, int size) {
  std::vector<std::string> vocabulary(size);
  for (Token token = 0; token < size; ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    if (!tokenizer.is_special(token) || is_call_markup(bytes)) vocabulary[token] = bytes;
  }
  return vocabulary;
}

}  // namespace

struct Grammars::Compilation {
  std::string key;
  std::string field;
  std::chrono::seconds allowed;
  Clock::time_point deadline = Clock::now() + allowed;

  std::mutex mutex;
  std::shared_ptr<const grammar::Grammar> grammar;
  std::exception_ptr failure;
  std::list<Wake> wakes;
};

// All that a compilation's thread touches.
struct Grammars::Shared {
  struct Entry {
    std::string key;
    std::shared_ptr<const grammar::Grammar> grammar;
    int64_t bytes;
  };

  std::shared_ptr<const grammar::Grammar> compile(const AnswerFormat& format, const std::string& field) {
    std::unique_lock lock(building);
    grammar::Compiler& ready = compiler ? *compiler : compiler.emplace(std::exchange(vocabulary, {}));
    lock.unlock();
    try {
      return ready.compile(format.source, format.marked);
    } catch (const Error& error) {
      reject(field, "{} cannot be used: {}", field, error.what());
    }
  }

  void keep(const std::string& key, const std::shared_ptr<const grammar::Grammar>& grammar) {
    // XGrammar's count leaves out the overhead of its many small tables.
    constexpr int64_t kOverhead = 64 << 10;
    Entry entry{key, grammar, grammar::memory_bytes(*grammar) + std::ssize(key) + kOverhead};
    const std::lock_guard lock(mutex);
    if (by_key.contains(key)) return;
    bytes += entry.bytes;
    recent.push_front(std::move(entry));
    by_key[recent.front().key] = recent.begin();
    for (; bytes > kCacheBytes; recent.pop_back()) {
      bytes -= recent.back().bytes;
      by_key.erase(recent.back().key);
    }
  }

  void run(const std::shared_ptr<Compilation>& job, const ReplyFormat& reply,
           const std::optional<OutputFormat>& output) {
    std::ignore = nice(kNiceness);  // on Linux, of this thread alone
    std::shared_ptr<const grammar::Grammar> grammar;
    std::exception_ptr failure;
    try {
      grammar = compile(answer_format(reply, output), job->field);
      keep(job->key, grammar);
    } catch (...) {
      failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex, job->mutex);
    running.remove(job);
    job->grammar = std::move(grammar);
    job->failure = std::move(failure);
    for (const Wake& wake : job->wakes) wake();
  }

  std::once_flag listed;
  std::vector<std::string> vocabulary;  // until there is a compiler
  std::mutex building;
  std::optional<grammar::Compiler> compiler;

  std::mutex mutex;
  std::list<std::shared_ptr<Compilation>> running;
  std::list<Entry> recent;  // the latest first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key;
  int64_t bytes = 0;
};

Grammars::Pending::Pending(std::shared_ptr<Compilation> compilation, Wake wake) : compilation_(std::move(compilation)) {
  const std::lock_guard lock(compilation_->mutex);
  wake_ = compilation_->wakes.insert(compilation_->wakes.end(), std::move(wake));
}

Grammars::Pending::~Pending() {
  const std::lock_guard lock(compilation_->mutex);
  compilation_->wakes.erase(wake_);
}

std::shared_ptr<const grammar::Grammar> Grammars::Pending::grammar() const {
  Compilation& job = *compilation_;
  const std::lock_guard lock(job.mutex);
  if (job.failure) std::rethrow_exception(job.failure);
  if (job.grammar || Clock::now() < job.deadline) return job.grammar;
  reject(job.field,
         "{} takes more than {} s to compile. The usual cause is a counted repetition of a wide class, such as "
         ".{{0,1000}}",
         job.field, job.allowed.count());
}

Grammars::Clock::time_point Grammars::Pending::deadline() const { return compilation_->deadline; }

Grammars::Grammars(const TextModel& text, int vocab_size, CompileLimits limits)
    : text_(text), vocab_size_(vocab_size), limits_(limits), shared_(std::make_shared<Shared>()) {}

bool Grammars::find(const Prompt& prompt, GenerationOptions& options) {
  const std::string key = key_of(format_of(prompt), options);
  if (key.empty()) return true;
  const std::lock_guard lock(shared_->mutex);
  const auto found = shared_->by_key.find(key);
  if (found == shared_->by_key.end()) return false;
  shared_->recent.splice(shared_->recent.begin(), shared_->recent, found->second);
  options.grammar = found->second->grammar;
  return true;
}

std::unique_ptr<Grammars::Pending> Grammars::compile(const Prompt& prompt, const GenerationOptions& options,
                                                     Wake wake) {
  const std::shared_ptr<Compilation> job(
      new Compilation{key_of(format_of(prompt), options), field_of(options), limits_.time});
  const Tokenizer& tokenizer = text_.tokenizer(job->field);
  std::call_once(shared_->listed, [&] { shared_->vocabulary = vocabulary_of(tokenizer, vocab_size_); });

  const std::lock_guard lock(shared_->mutex);
  // An error names the field, so that must agree too.
  const auto same = std::ranges::find_if(
      shared_->running, [&](const auto& other) { return other->key == job->key && other->field == job->field; });
  if (same != shared_->running.end()) return std::make_unique<Pending>(*same, std::move(wake));
  if (shared_->running.size() >= limits_.at_once) return nullptr;
  std::thread(&Shared::run, shared_, job, format_of(prompt), options.output).detach();
  shared_->running.push_back(job);
  return std::make_unique<Pending>(job, std::move(wake));
}

}  // namespace sluice::chat
