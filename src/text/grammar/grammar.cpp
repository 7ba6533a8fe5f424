#include "text/grammar/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <ctime>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/grammar/regex.h"

namespace {

thread_local std::string last_warning;

}  // namespace

// The hooks of XGRAMMAR_LOG_CUSTOMIZE. Without them a client's text would reach the log, and a source path the client.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string&, int, const std::string& message) {
  sluice::fail("{:.400}", message);
}

// Those about a regex are left out, since check_regex has already refused what would matter.
void LogMessageImpl(const std::string&, int, int, const std::string& message) {
  if (message.find("egex") == std::string::npos) last_warning = message;
}

// The hook that XGrammar.cmake adds. It gives the regex of a whole JSON string, and whether to make rules of it. A
// pattern that only XGrammar's automata read, such as one with (?i), is left to them, and they keep to JSON.
std::optional<std::pair<std::string, bool>> QuotedRegex(const std::string& pattern) {
  using namespace sluice::grammar;
  try {
    check_regex_syntax(pattern);
  } catch (const sluice::Error&) {
    return std::nullopt;
  }
  // With counts on both a group and a class, an automaton is slow to compile, but rules can be too slow to follow.
  const bool automaton = suits_an_automaton(pattern) || pattern.find("){") != std::string::npos;
  return std::pair(countable_regex(pattern, Frame::json_string), !automaton);
}

}  // namespace xgrammar

namespace sluice::grammar {
namespace {

constexpr int64_t kRuleCacheBytes = int64_t{256} << 20;

// A mask takes tens of microseconds, and a few milliseconds inside a long pattern.
constexpr double kSpareSeconds = 2;
constexpr double kSecondsPerCall = 0.01;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

// XGrammar throws exceptions of many types.
template <typename Work>
auto translating_errors(const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail("{:.400}", error.what());
  }
}

}  // namespace

class Grammar {
 public:
  xgrammar::CompiledGrammar compiled;
  bool marked;
  std::vector<Token> barred;  // if it is marked, those that hold kEndMark
};

struct Matcher::Impl {
  template <typename Work>
  bool metered(const Work& work) {
    const double start = thread_seconds();
    const bool result = work();
    spare_seconds = std::min(spare_seconds + kSecondsPerCall - (thread_seconds() - start), kSpareSeconds);
    if (spare_seconds < 0) fail("the grammar takes too long to follow. Make it less ambiguous.");
    return result;
  }

  xgrammar::GrammarMatcher matcher;
  Grammar grammar;
  double spare_seconds = kSpareSeconds;
};

Matcher::Matcher(const Grammar& grammar) : impl_(new Impl{xgrammar::GrammarMatcher(grammar.compiled), grammar}) {}
Matcher::Matcher(const Matcher& other) : impl_(new Impl{other.impl_->matcher.Fork(), other.impl_->grammar}) {}
Matcher::~Matcher() = default;

void Matcher::fill(std::span<uint32_t> mask) {
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  impl_->metered([&] { return impl_->matcher.FillNextTokenBitmask(&tensor); });
  for (const Token token : impl_->grammar.barred) mask[token / 32] &= ~(1U << (token % 32));
}

bool Matcher::accept(Token token) {
  if (std::ranges::binary_search(impl_->grammar.barred, token)) return false;
  return impl_->metered([&] { return impl_->matcher.AcceptToken(token); });
}

bool Matcher::accept(std::string_view text) {
  return impl_->metered([&] { return impl_->matcher.AcceptString(std::string(text)); });
}

void Matcher::roll_back() { impl_->matcher.Rollback(1); }

bool Matcher::complete() const {
  xgrammar::GrammarMatcher& matcher = impl_->matcher;
  if (matcher.IsCompleted()) return true;
  if (!impl_->grammar.marked || !matcher.AcceptString({kEndMark})) return false;
  const bool completed = matcher.IsCompleted();
  matcher.Rollback(1);
  return completed;
}

struct Compiler::Impl {
  xgrammar::GrammarCompiler compiler;
  std::vector<Token> with_mark{};
};

// Ending is left to the caller, so there are no stop tokens. There is one thread, since an exception in XGrammar's own
// pool would end the process.
Compiler::Compiler(const std::vector<std::string>& vocabulary)
    : impl_(new Impl{{xgrammar::TokenizerInfo(vocabulary, xgrammar::VocabType::RAW, std::nullopt, std::vector<int>()),
                      /*max_threads=*/1, /*cache_enabled=*/true, kRuleCacheBytes}}) {
  for (Token token = 0; token < std::ssize(vocabulary); ++token) {
    if (vocabulary[token].find(kEndMark) != std::string::npos) impl_->with_mark.push_back(token);
  }
}

Compiler::~Compiler() = default;

std::shared_ptr<const Grammar> Compiler::compile(const std::string& format, bool marked) {
  const std::string tag = R"({"type": "structural_tag", "format": )" + format + "}";
  const auto compiled = translating_errors([&] { return impl_->compiler.CompileStructuralTag(tag); });
  return std::make_shared<Grammar>(Grammar{compiled, marked, marked ? impl_->with_mark : std::vector<Token>()});
}

int64_t memory_bytes(const Grammar& grammar) { return static_cast<int64_t>(grammar.compiled.MemorySizeBytes()); }

void check_schema(const std::string& schema) {
  last_warning.clear();
  translating_errors([&] { return xgrammar::Grammar::FromJSONSchema(schema); });
  if (!last_warning.empty()) fail("{:.400}", last_warning.substr(0, last_warning.find(';')));
}

void check_regex_syntax(const std::string& pattern) {
  translating_errors([&] { return xgrammar::Grammar::FromRegex(pattern); });
}

std::string single_line_grammar(const std::string& schema) {
  return translating_errors(
      [&] { return xgrammar::Grammar::FromJSONSchema(schema, /*any_whitespace=*/false).ToString(); });
}

}  // namespace sluice::grammar
