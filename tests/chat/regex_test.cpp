// Expected values are those of std::regex, whose dialect is ECMAScript's.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <regex>

#include "base/error.h"
#include "text/grammar/formats.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"
#include "text/utf8.h"

namespace sluice::grammar {
namespace {

using namespace std::string_view_literals;

constexpr std::wstring_view kLetters = L"abfAZ09_ -]^\\\"|.\n\t\x1f\u00e9\u00ff\u0101\u4e00\U0001F30D\0"sv;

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

std::shared_ptr<const Grammar> compile_format(const Json& format, bool marked) {
  static Compiler compiler = [] {
    std::vector<std::string> vocabulary;
    std::ranges::transform(words(), std::back_inserter(vocabulary), narrow);
    return Compiler(vocabulary);
  }();
  return compiler.compile(to_text(format), marked);
}

std::shared_ptr<const Grammar> compile(const std::wstring& pattern, bool marked) {
  return compile_format(marked ? marked_regex(narrow(pattern)) : regex(narrow(pattern)), marked);
}

std::shared_ptr<const Grammar> compile_schema(const std::wstring& pattern) {
  return compile_format(json_value(enforceable_schema({{"type", "string"}, {"pattern", narrow(pattern)}})), false);
}

bool takes_whole(const Grammar& grammar, std::string_view text) {
  Matcher matcher(grammar);
  return matcher.accept(text) && matcher.complete();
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
                                                L"(\\w+ )",
                                                L"(?:[^\u00e9]|\\x1f0)",
                                                L"[\\w \\t]",
                                                L"[\\u00e0-\\u00ffa-b]",
                                                L"[^\u4e00-\u9fa5]"};
  static const std::vector<std::wstring> kCounts{L"", L"", L"?", L"*", L"{2}", L"{0,3}", L"{1,2}", L"{2,}", L"{1,200}"};
  std::wstring pattern;
  for (int atoms = 1 + static_cast<int>(dice() % 3); atoms > 0; --atoms) {
    pattern += kAtoms[dice() % kAtoms.size()];
    pattern += kCounts[dice() % (pattern.back() == L')' ? kCounts.size() - 2 : kCounts.size())];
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

// Between quotes, a word is taken only if that is JSON for a match, and always if it matches and needs no escape.
TEST(Regex, APatternWritesOnlyJsonThatMatches) {
  std::mt19937 dice(2);
  int matches = 0;
  for (int round = 0; round < 150; ++round) {
    const std::wstring pattern = random_pattern(dice);
    SCOPED_TRACE(narrow(pattern));
    const std::wregex oracle(pattern);
    const auto grammar = compile_schema(pattern);
    for (const std::wstring& word : words()) {
      const std::string quoted = '"' + narrow(word) + '"';
      const bool taken = takes_whole(*grammar, quoted);
      if (Json(narrow(word)).dump() == quoted) {
        ASSERT_EQ(taken, std::regex_match(word, oracle)) << quoted;
      } else if (taken) {
        ASSERT_TRUE(Json::accept(quoted)) << quoted;
        const std::string value = Json::parse(quoted);
        ASSERT_TRUE(std::regex_match(std::wstring(value.begin(), value.end()), oracle)) << quoted;
      }
      matches += static_cast<int>(taken);
    }
  }
  EXPECT_GT(matches, 5000);
}

std::wstring random_groups(std::mt19937& dice, int depth) {
  static const std::vector<std::wstring> kCounts{L"", L"", L"?", L"?", L"*", L"+", L"{2}", L"{0,2}", L"{1,}", L"{2,}"};
  std::wstring pattern;
  for (int atoms = 1 + static_cast<int>(dice() % 3); atoms > 0; --atoms) {
    const bool group = depth > 0 && dice() % 2 == 0;
    // The first letter keeps a group from matching nothing, where std::regex takes exponential time.
    const auto letter = [&] { return std::wstring{L"abc"[dice() % 3]}; };
    const auto branch = [&] { return letter() + (dice() % 2 == 0 ? L"+" : L"") + random_groups(dice, depth - 1); };
    std::wstring atom = group ? branch() : letter();
    if (group && dice() % 2 == 0) atom += L'|' + letter();
    pattern += group ? L'(' + atom + L')' : atom;
    pattern += kCounts[dice() % (group ? kCounts.size() : 6)];
  }
  return pattern;
}

TEST(Regex, NestedGroupsMatchEveryShortText) {
  std::vector<std::wstring> texts{L""};
  for (size_t i = 0; texts[i].size() < 6; ++i) {
    for (const wchar_t letter : L"abc"sv) texts.push_back(texts[i] + letter);
  }
  std::mt19937 dice(3);
  int matches = 0;
  for (int round = 0; round < 200; ++round) {
    const std::wstring pattern = round == 0 ? L"(ab+|c){2,}" : random_groups(dice, 1 + round % 2);
    const std::wregex oracle(pattern);
    const auto alone = compile(pattern, false), in_schema = compile_schema(pattern),
               in_any_case = compile_schema(L"(?i)" + pattern);
    for (const std::wstring& text : texts) {
      const bool expected = std::regex_match(text, oracle);
      const std::string quoted = '"' + narrow(text) + '"';
      ASSERT_EQ(takes_whole(*alone, narrow(text)), expected) << narrow(pattern) << quoted;
      ASSERT_EQ(takes_whole(*in_schema, quoted), expected) << narrow(pattern) << quoted;
      ASSERT_EQ(takes_whole(*in_any_case, quoted), expected) << narrow(pattern) << quoted;
      matches += static_cast<int>(expected);
    }
  }
  EXPECT_GT(matches, 2000);
}

TEST(Regex, APatternEscapesWhatJsonMust) {
  const std::vector<std::pair<std::wstring, std::string>> cases{{L"^say \"\\w+\"$", "say \"hi\""},
                                                                {L"C:\\\\\\w+", "C:\\dir"},
                                                                {L"a\\n{2}b|c", "a\n\nb"},
                                                                {L"a[\\t\\x01]+", "a\t\x01"},
                                                                {L"\u00e9\tb", "\u00e9\tb"}};
  for (const auto& [pattern, value] : cases) {
    const auto grammar = compile_schema(pattern);
    EXPECT_TRUE(takes_whole(*grammar, Json(value).dump())) << value;
    EXPECT_FALSE(takes_whole(*grammar, '"' + value + '"')) << value;
  }
}

TEST(Regex, APatternMayIgnoreCase) {
  const auto grammar = compile_schema(L"(?i)a.");
  EXPECT_TRUE(takes_whole(*grammar, R"("Ab")"));
  EXPECT_FALSE(takes_whole(*grammar, R"("A"")"));
}

// Unrolled, each count has a table of its own.
TEST(Regex, ACountedClassTakesOneTable) {
  for (const std::wstring atom : {L".", L"\\w", L"[a-z ]", L"[^\\n]", L"[\\s\\S]"}) {
    const auto bytes = [&](const wchar_t* rest) { return memory_bytes(*compile(atom + rest, true)); };
    EXPECT_EQ(bytes(L"{1,100}"), bytes(L"{1,5}")) << narrow(atom);
    EXPECT_EQ(bytes(L"{1,100}$"), bytes(L"{1,5}$")) << narrow(atom);
    const auto in_schema = [&](const wchar_t* rest) { return memory_bytes(*compile_schema(L'^' + atom + rest)); };
    EXPECT_EQ(in_schema(L"{1,100}$"), in_schema(L"{1,5}$")) << narrow(atom);
  }
}

TEST(Regex, NulIsRefused) {
  for (const std::string_view pattern : {"a\\0"sv, "a\\x00"sv, "a\0b"sv}) EXPECT_THROW(marked_regex(pattern), Error);
}

}  // namespace
}  // namespace sluice::grammar
