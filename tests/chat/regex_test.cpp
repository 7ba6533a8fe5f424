// Expected values are those of std::regex, whose dialect is ECMAScript's.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <regex>

#include "base/error.h"
#include "text/grammar/formats.h"
#include "text/grammar/grammar.h"
#include "text/utf8.h"

namespace sluice::grammar {
namespace {

using namespace std::string_view_literals;

constexpr std::wstring_view kLetters = L"abfAZ09_ -]^\\|.\n\t\x1f\u00e9\u00ff\u0101\u4e00\U0001F30D\0"sv;

std::string narrow(std::wstring_view wide) {
  std::string text;
  for (const wchar_t code : wide) utf8::append(text, code);
  return text;
}

// Every word of one letter or two.
const std::vector<std::wstring>& words() {
  static const std::vector<std::wstring> all = [] {
    std::vector<std::wstring> made;
    for (const wchar_t first : kLetters) {
      made.push_back({first});
      for (const wchar_t second : kLetters) made.push_back({first, second});
    }
    return made;
  }();
  return all;
}

std::shared_ptr<const Grammar> compile(const std::wstring& pattern, bool marked) {
  static Compiler compiler = [] {
    std::vector<std::string> vocabulary;
    std::ranges::transform(words(), std::back_inserter(vocabulary), narrow);
    return Compiler(vocabulary);
  }();
  return compiler.compile(to_text(marked ? marked_regex(narrow(pattern)) : regex(narrow(pattern))), marked);
}

std::vector<Token> allowed_by(Matcher& matcher) {
  std::vector<uint32_t> mask((words().size() + 31) / 32);
  matcher.fill(mask);
  std::vector<Token> tokens;
  for (Token token = 0; token < std::ssize(words()); ++token) {
    if (mask[token / 32] >> (token % 32) & 1) tokens.push_back(token);
  }
  return tokens;
}

std::wstring random_pattern(std::mt19937& dice) {
  static const std::vector<std::wstring> kAtoms{L"[\\s\\S]",
                                                L"\\w",
                                                L"\\W",
                                                L"\\d",
                                                L"\\S",
                                                L"[a-f]",
                                                L"[^a]",
                                                L"[^-a]",
                                                L"[a-]",
                                                L"a",
                                                L"\\|",
                                                L"\\.",
                                                L"\\x41",
                                                L"[\\]^]",
                                                L"[|.]",
                                                L"[^\\s\\\\]",
                                                L"[\\x1fA]",
                                                L"\\n",
                                                L"[\\D]",
                                                L"[ -@]",
                                                L"\u00e9",
                                                L"(a|b.?)",
                                                L"[\\w \\t]",
                                                L"[\\u00e0-\\u00ffa-b]",
                                                L"[^\u4e00-\u9fa5]"};
  static const std::vector<std::wstring> kCounts{L"", L"", L"?", L"*", L"{2}", L"{0,3}", L"{1,2}", L"{2,}", L"{1,200}"};
  std::wstring pattern;
  for (int atoms = 1 + static_cast<int>(dice() % 3); atoms > 0; --atoms) {
    pattern += kAtoms[dice() % kAtoms.size()];
    pattern += kCounts[dice() % (pattern.back() == L')' ? 3 : kCounts.size())];
    if (atoms > 1 && dice() % 5 == 0) pattern += L'|';
  }
  return pattern;
}

TEST(Regex, AllowsAndEndsWhereTheTextMatches) {
  std::mt19937 dice(1);
  int matches = 0;
  for (int round = 0; round < 150; ++round) {
    const std::wstring pattern = random_pattern(dice);
    SCOPED_TRACE(narrow(pattern));
    // XGrammar's dot takes a newline too.
    const std::wregex oracle(std::regex_replace(pattern, std::wregex(L"b\\.\\?"), L"b[^]?"));
    Matcher matcher(*compile(pattern, /*marked=*/round % 3 > 0));
    std::wstring text;
    for (int step = 0; step < 4; ++step) {
      const std::vector<Token> allowed = allowed_by(matcher);
      for (Token token = 0; token < std::ssize(words()); ++token) {
        const std::wstring longer = text + words()[token];
        const bool expected = longer.find(L'\0') == std::wstring::npos && std::regex_match(longer, oracle);
        const bool taken = matcher.accept(token);
        ASSERT_EQ(taken, std::ranges::binary_search(allowed, token)) << narrow(longer);
        ASSERT_EQ(taken && matcher.complete(), expected) << narrow(longer);
        if (taken) matcher.roll_back();
        matches += static_cast<int>(expected);
      }
      if (allowed.empty()) {
        ASSERT_TRUE(matcher.complete()) << narrow(text);
        break;
      }
      const Token next = allowed[dice() % allowed.size()];
      ASSERT_TRUE(matcher.accept(next));
      text += words()[next];
    }
  }
  EXPECT_GT(matches, 10000);
}

// Unrolled, each count has a table of its own.
TEST(Regex, ACountedClassTakesOneTable) {
  for (const std::wstring atom : {L".", L"\\w", L"[a-z ]", L"[^\\n]", L"[\\s\\S]"}) {
    const auto bytes = [&](const wchar_t* rest) { return memory_bytes(*compile(atom + rest, true)); };
    EXPECT_EQ(bytes(L"{1,100}"), bytes(L"{1,5}")) << narrow(atom);
    EXPECT_EQ(bytes(L"{1,100}$"), bytes(L"{1,5}$")) << narrow(atom);
  }
}

TEST(Regex, NulIsRefused) {
  for (const std::string_view pattern : {"a\\0"sv, "a\\x00"sv, "a\0b"sv}) EXPECT_THROW(marked_regex(pattern), Error);
}

}  // namespace
}  // namespace sluice::grammar
