#include "text/grammar/regex.h"

#include <algorithm>
#include <charconv>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "text/utf8.h"

namespace sluice::grammar {
namespace {

using Range = std::pair<char32_t, char32_t>;  // both included
using Class = std::vector<Range>;

constexpr char32_t kLastCode = 0x10FFFF;

Class only(char32_t code) { return {{code, code}}; }
bool is_single(const Class& members) { return members.size() == 1 && members[0].first == members[0].second; }

Class complement(Class members) {
  std::ranges::sort(members);
  Class others;
  char32_t next = 0;
  for (const auto& [first, last] : members) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCode) others.emplace_back(next, kLastCode);
  return others;
}

Class without(Class members, const Class& dropped) {
  Class others = complement(std::move(members));
  others.insert(others.end(), dropped.begin(), dropped.end());
  return complement(std::move(others));
}

// ECMA-262, CharacterClassEscape.
Class named_class(char letter) {
  if (letter == 'd') return {{'0', '9'}};
  if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

bool skip(std::string_view& text, char wanted) {
  if (!text.starts_with(wanted)) return false;
  text.remove_prefix(1);
  return true;
}

char32_t take_character(std::string_view& text) {
  if (text.empty()) fail("it ends inside a class or an escape");
  return utf8::take(text);
}

char32_t take_hex(std::string_view& text, size_t count) {
  const bool braced = skip(text, '{');
  if (braced) count = text.find('}');
  const std::string_view digits = text.substr(0, count);
  uint32_t code = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
  if (error != std::errc() || std::cmp_not_equal(end - digits.data(), count) || code > kLastCode) {
    fail("'{:.16}' is not the code of a character", digits);
  }
  text.remove_prefix(count + (braced ? 1 : 0));
  return code;
}

// A character or an escape.
Class take_member(std::string_view& text) {
  if (!skip(text, '\\')) return only(take_character(text));
  const char32_t code = take_character(text);
  if (code == 'x' || code == 'u') return only(take_hex(text, code == 'x' ? 2 : 4));
  if (code == 'd' || code == 's' || code == 'w') return named_class(static_cast<char>(code));
  if (code == 'D' || code == 'S' || code == 'W') return complement(named_class(static_cast<char>(code - 'A' + 'a')));
  const size_t control = std::u32string_view(U"0tnvfr").find(code);
  return only(control == std::u32string_view::npos ? code : U"\0\t\n\v\f\r"[control]);
}

// What follows a `[`.
Class take_class(std::string_view& text) {
  const bool negated = skip(text, '^');
  Class members;
  while (!skip(text, ']')) {
    Class member = take_member(text);
    if (is_single(member) && !text.starts_with("-]") && skip(text, '-')) {
      const Class last = take_member(text);
      if (!is_single(last) || last < member) fail("a range in a class must rise from one character to another");
      member[0].second = last[0].second;
    }
    members.insert(members.end(), member.begin(), member.end());
  }
  return negated ? complement(std::move(members)) : members;
}

void write_literal(std::string& out, char32_t code) {
  out += sluice::format("\\u{{{:x}}}", static_cast<uint32_t>(code));
}

// XGrammar respells a \u below 0x100 as \x, and then reads any hexadecimal digits after it as part of the code.
void write_character(std::string& out, char32_t code) {
  const bool special = code == '\0' || code == '\n' || code == '\r' || code == '\\' || code == ']' || code == '-';
  special || code > 0xFF ? write_literal(out, code) : utf8::append(out, code);
}

void write_class(std::string& out, Class members) {
  Class excluded = complement(std::move(members));
  excluded.insert(excluded.begin(), {kEndMark, kEndMark});
  out += "[^";
  for (const auto& [first, last] : excluded) {
    write_character(out, first);
    out += '-';
    write_character(out, last);
  }
  out += ']';
}

void write_atom(std::string& out, const Class& members) {
  if (members == only(kEndMark)) fail("the character NUL cannot be written");
  is_single(members) ? write_literal(out, members[0].first) : write_class(out, members);
}

// RFC 8259, section 7.
void write_json_atom(std::string& out, const Class& members) {
  const Class plain = without(members, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  if (!plain.empty() || members.empty()) return write_atom(out, plain);
  char separator = '(';
  for (const auto& [first, last] : without(members, {})) {
    for (char32_t code = first; code <= last; ++code) {
      out += std::exchange(separator, '|');
      const std::string quoted = to_text(std::string(1, static_cast<char>(code)));
      for (const char letter : quoted.substr(1, quoted.size() - 2)) write_literal(out, letter);
    }
  }
  out += ')';
}

}  // namespace

std::string countable_regex(std::string_view pattern, Frame frame) {
  const bool json = frame == Frame::json_string;
  const auto write = json ? write_json_atom : write_atom;
  const std::string start = json ? "\"" : "";
  std::string out = start, end = start;
  if (frame == Frame::marked) write_character(end, kEndMark);
  for (int depth = 0; !pattern.empty();) {
    const char symbol = pattern.front();
    if (skip(pattern, '.')) {
      // A schema's validator stops at ECMA-262's line terminators.
      write(out, complement(json ? Class{{0x2028, 0x2029}} : Class()));
    } else if (skip(pattern, '[')) {
      write(out, take_class(pattern));
    } else if (symbol == '\\' || symbol == '"' || static_cast<unsigned char>(symbol) < ' ') {
      write(out, take_member(pattern));
    } else {
      depth += static_cast<int>(symbol == '(') - static_cast<int>(symbol == ')');
      const bool parts = symbol == '|' && depth == 0;
      out += parts ? sluice::format("{}|{}", end, start) : std::string{symbol};
      pattern.remove_prefix(1);
    }
  }
  return out + end;
}

bool suits_an_automaton(std::string_view pattern) {
  bool repeats_a_group = false;
  for (size_t i = 1; i < pattern.size(); ++i) {
    const bool after_group = pattern[i - 1] == ')';
    if (pattern[i] == '{' && !after_group) return false;
    repeats_a_group |= after_group && (pattern[i] == '{' || pattern[i] == '*' || pattern[i] == '+');
  }
  return repeats_a_group;
}

}  // namespace sluice::grammar
