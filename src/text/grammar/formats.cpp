#include "text/grammar/formats.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.h"
#include "text/grammar/grammar.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema.h"

namespace sluice::grammar {
namespace {

// XGrammar recurses on groups and on rules. Counting them bounds its depth without parsing the source twice.
constexpr int64_t kMaxGroups = 1000;
constexpr int64_t kMaxRules = 1000;
constexpr size_t kMaxRegexBytes = 8 << 10;

// Enough for any indentation, but it stops a model that would write whitespace for ever.
constexpr int kMaxWhitespace = 64;

int64_t occurrences(std::string_view text, std::string_view part) {
  int64_t count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

void check_count(int64_t count, int64_t most, std::string_view what) {
  if (count > most) fail("it has {} {}, and the limit is {}", count, what, most);
}

void check_rules(std::string_view source, bool lark) {
  check_count(occurrences(source, "(") + (lark ? occurrences(source, "[") : 0), kMaxGroups, "groups");
  check_count(occurrences(source, lark ? ":" : "::="), kMaxRules, "rules");
}

Json regex_format(std::string_view pattern, Frame frame) {
  check_regex(pattern);
  check_regex_syntax(std::string(pattern));
  const std::string countable = countable_regex(pattern, frame);
  if (!suits_an_automaton(pattern)) return {{"type", "regex"}, {"pattern", countable}};
  return {
      {"type", "grammar"}, {"grammar", sluice::format("root ::= Regex({})", to_text(countable))}, {"syntax", "ebnf"}};
}

// The formats in a user's tag get the same treatment as those given alone.
void check_formats(Json& node) {
  if (!node.is_structured()) return;
  const Json type = node.is_object() ? node.value("type", Json()) : Json();
  if (type == "json_schema") {
    node["json_schema"] = enforceable_schema(node["json_schema"]);
  } else if (type == "regex") {
    node = regex(node.at("pattern").get<std::string>());
  } else if (type == "grammar") {
    check_rules(node.at("grammar").get_ref<const std::string&>(), node.value("syntax", "") == "lark");
  } else {
    for (Json& part : node) check_formats(part);
  }
}

Json triggered_structures(const Json& tag) {
  Json tags = Json::array();
  for (const Json& structure : tag.at("structures")) {
    const Json content{{"type", "json_schema"}, {"json_schema", structure.at("schema")}};
    tags.push_back(
        {{"type", "tag"}, {"begin", structure.at("begin")}, {"content", content}, {"end", structure.at("end")}});
  }
  return {{"type", "triggered_tags"}, {"triggers", tag.at("triggers")}, {"tags", std::move(tags)}};
}

}  // namespace

Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json sequence(std::vector<Json> parts) { return {{"type", "sequence"}, {"elements", std::move(parts)}}; }
Json either(std::vector<Json> alternatives) { return {{"type", "or"}, {"elements", std::move(alternatives)}}; }
Json optional(Json part) { return {{"type", "optional"}, {"content", std::move(part)}}; }
Json repeated(Json part) { return {{"type", "star"}, {"content", std::move(part)}}; }

Json text_without(const std::vector<std::string_view>& excluded) {
  return {{"type", "any_text"}, {"excludes", excluded}};
}

Json regex(std::string_view pattern) { return pattern.empty() ? literal("") : regex_format(pattern, Frame::none); }
Json marked_regex(std::string_view pattern) { return regex_format(pattern, Frame::marked); }

Json rules(std::string_view source) {
  const bool lark = source.find("::=") == std::string_view::npos;
  check_rules(source, lark);
  return {{"type", "grammar"}, {"grammar", source}, {"syntax", lark ? "lark" : "ebnf"}};
}

Json json_value(Json schema) {
  return {{"type", "json_schema"}, {"json_schema", std::move(schema)}, {"max_whitespace_cnt", kMaxWhitespace}};
}

Json structural_tag(const Json& tag) {
  try {
    Json format = tag.contains("format") ? tag["format"] : triggered_structures(tag);
    check_formats(format);
    return format;
  } catch (const Json::exception& error) {
    fail("it is no structural tag: {:.200}", error.what());
  }
}

void check_regex(std::string_view pattern) {
  check_count(std::ssize(pattern), kMaxRegexBytes, "bytes");
  check_count(occurrences(pattern, "("), kMaxGroups, "groups");
  constexpr std::string_view kKnownEscapes = "dDsSwWfnrtvux0";
  for (size_t i = 0; i + 1 < pattern.size(); ++i) {
    for (const std::string_view assertion : {"(?=", "(?!", "(?<=", "(?<!"}) {
      if (pattern.substr(i).starts_with(assertion)) fail("the assertion {}...) cannot be enforced", assertion);
    }
    if (pattern[i] != '\\') continue;
    const char escaped = pattern[++i];
    if (std::isalnum(static_cast<unsigned char>(escaped)) != 0 && kKnownEscapes.find(escaped) == kKnownEscapes.npos) {
      fail("the escape \\{} cannot be enforced", escaped);
    }
  }
}

}  // namespace sluice::grammar
