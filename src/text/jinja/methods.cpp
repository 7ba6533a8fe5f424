#include <utf8proc.h>

#include <algorithm>

#include "text/jinja/builtin.h"
#include "text/jinja/containers.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace sluice::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

template <Sides sides>
Value strip_method(const Call& call) {
  return text(strip(call.heap, call.self.text, sides, call.arguments.bind("chars")[0]));
}

template <Case to>
Value case_method(const Call& call) {
  return change_case(call.heap, call.self.text, to);
}

template <Align align>
Value pad_method(const Call& call) {
  const auto [width, fill] = call.arguments.bind("width", "fillchar");
  return pad(call.heap, call.self.text, width.as_index(), align, fill.or_else(text(" ")).as_text());
}

// The arguments (part, start, end) that the searching methods share.
struct Search {
  explicit Search(const Call& call) {
    const auto [sub, start, end] = call.arguments.bind("sub", "start", "end");
    part = sub;
    within = slice(call.heap, call.self, start, end, {}).text;
  }

  Value part;
  std::string_view within;
};

template <Sides side>
Value has_affix(const Call& call) {
  const Search query(call);
  const Items affixes = query.part.is(Kind::tuple) ? query.part.items : Items(&query.part, 1);
  return boolean(std::any_of(affixes.begin(), affixes.end(), [&](const Value& affix) {
    call.heap.spend_on(affix.as_text());
    return side == Sides::left ? query.within.starts_with(affix.text) : query.within.ends_with(affix.text);
  }));
}

template <Sides side>
Value remove_affix(const Call& call) {
  const std::string_view string = call.self.text;
  const size_t size = has_affix<side>(call).truthy() ? call.arguments.at(0).as_text().size() : 0;
  return text(side == Sides::left ? string.substr(size) : string.substr(0, string.size() - size));
}

template <Sides side>
size_t search_from(Heap& heap, std::string_view string, std::string_view part) {
  return side == Sides::left ? search(heap, string, part) : search_backwards(heap, string, part);
}

template <Sides side, bool must_exist>
Value find(const Call& call) {
  const Search query(call);
  const size_t at = search_from<side>(call.heap, query.within, query.part.as_text());
  if (at == kNowhere && must_exist) fail("the substring was not found");
  if (at == kNowhere) return integer(-1);
  return integer(length(call.heap, text(call.self.text.substr(0, query.within.data() - call.self.text.data() + at))));
}

Value count_parts(const Call& call) {
  Search query(call);
  const std::string_view part = query.part.as_text();
  if (part.empty()) return integer(length(call.heap, text(query.within)) + 1);
  int64_t count = 0;
  for (size_t at = 0; (at = search(call.heap, query.within, part)) != kNowhere; ++count) {
    query.within.remove_prefix(at + part.size());
  }
  return integer(count);
}

// Takes the piece on one side of `rest`, and the separator with it. Without a separator, white space separates.
template <Sides side>
std::optional<std::string_view> take_piece(Heap& heap, std::string_view& rest, const Value& separator) {
  const std::string_view whole = rest;
  if (!separator.is_given()) {
    const auto in_word = [](char32_t code) { return !is_space(code); };
    const std::string_view after =
        side == Sides::left ? utf8::strip_left(whole, in_word) : utf8::strip_right(whole, in_word);
    const std::string_view word =
        side == Sides::left ? whole.substr(0, whole.size() - after.size()) : whole.substr(after.size());
    heap.spend_on(word);
    if (after.empty()) return std::nullopt;
    rest = strip(heap, after, side);
    return word;
  }
  if (separator.as_text().empty()) fail("a separator cannot be empty");
  const size_t at = search_from<side>(heap, whole, separator.text);
  if (at == kNowhere) return std::nullopt;
  const std::string_view before = whole.substr(0, at);
  const std::string_view after = whole.substr(at + separator.text.size());
  rest = side == Sides::left ? after : before;
  return side == Sides::left ? before : after;
}

template <Sides side>
Value split(const Call& call) {
  const auto [separator, limit] = call.arguments.bind("sep", "maxsplit");
  std::string_view rest = separator.is_given() ? call.self.text : strip(call.heap, call.self.text, side);
  std::vector<Value> pieces;
  for (int64_t left = limit.or_else(integer(-1)).as_index(); left != 0; --left) {
    const std::optional<std::string_view> piece = take_piece<side>(call.heap, rest, separator);
    if (!piece) break;
    call.heap.claim(sizeof(Value));
    pieces.push_back(text(*piece));
  }
  if (separator.is_given() || !rest.empty()) pieces.push_back(text(rest));
  if (side == Sides::right) std::reverse(pieces.begin(), pieces.end());
  return call.heap.sequence(pieces);
}

template <Sides side>
Value partition(const Call& call) {
  const Value separator = text(call.arguments.bind("sep")[0].as_text());
  std::string_view rest = call.self.text;
  const std::optional<std::string_view> piece = take_piece<side>(call.heap, rest, separator);
  std::array parts =
      piece ? std::array{text(*piece), separator, text(rest)} : std::array{call.self, text(""), text("")};
  if (side == Sides::right) std::swap(parts[0], parts[2]);
  return call.heap.sequence(parts, Kind::tuple);
}

template <utf8proc_category_t first, utf8proc_category_t last = first>
bool in_categories(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= first && category <= last;
}

constexpr auto kIsLetter = in_categories<UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO>;
constexpr auto kIsNumber = in_categories<UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO>;

bool is_alphanumeric(char32_t code) { return kIsLetter(code) || kIsNumber(code); }

template <bool (*holds)(char32_t)>
Value all_are(const Call& call) {
  call.heap.spend(call.self.text.size());
  return boolean(!call.self.text.empty() && utf8::strip_left(call.self.text, holds).empty());
}

template <Case wanted>
Value has_case(const Call& call) {
  const bool has_cased = !utf8::strip_left(call.self.text, [](char32_t code) { return !is_cased(code); }).empty();
  return boolean(change_case(call.heap, call.self.text, wanted).text == call.self.text && has_cased);
}

Value join_method(const Call& call) {
  const Items parts = iterate(call.heap, call.arguments.bind("iterable")[0]);
  for (const Value& part : parts) part.as_text();
  return join(call.heap, parts, call.self.text);
}

Value replace_method(const Call& call) {
  const auto [old, with, count] = call.arguments.bind("old", "new", "count");
  return replace(call.heap, call.self.text, old.as_text(), with.as_text(), count.or_else(integer(-1)).as_index());
}

Value zfill(const Call& call) {
  const std::string_view string = call.self.text;
  const int sign = string.starts_with('-') || string.starts_with('+') ? 1 : 0;
  const Value digits =
      pad(call.heap, string.substr(sign), call.arguments.bind("width")[0].as_index() - sign, Align::right, "0");
  return text(call.heap.concatenate(string.substr(0, sign), digits.text));
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", case_method<Case::capitalized>},
    {"center", pad_method<Align::center>},
    {"count", count_parts},
    {"endswith", has_affix<Sides::right>},
    {"find", find<Sides::left, false>},
    {"format", [](const Call& call) { return format_braces(call.heap, call.self.text, call.arguments); }},
    {"index", find<Sides::left, true>},
    {"isalnum", all_are<is_alphanumeric>},
    {"isalpha", all_are<kIsLetter>},
    {"isascii", [](const Call& call) { return boolean(length(call.heap, call.self) == call.self.text.size()); }},
    {"isdecimal", all_are<in_categories<UTF8PROC_CATEGORY_ND>>},
    {"isdigit", all_are<in_categories<UTF8PROC_CATEGORY_ND>>},
    {"islower", has_case<Case::lower>},
    {"isnumeric", all_are<kIsNumber>},
    {"isspace", all_are<is_space>},
    {"isupper", has_case<Case::upper>},
    {"join", join_method},
    {"ljust", pad_method<Align::left>},
    {"lower", case_method<Case::lower>},
    {"lstrip", strip_method<Sides::left>},
    {"partition", partition<Sides::left>},
    {"removeprefix", remove_affix<Sides::left>},
    {"removesuffix", remove_affix<Sides::right>},
    {"replace", replace_method},
    {"rfind", find<Sides::right, false>},
    {"rindex", find<Sides::right, true>},
    {"rjust", pad_method<Align::right>},
    {"rpartition", partition<Sides::right>},
    {"rsplit", split<Sides::right>},
    {"rstrip", strip_method<Sides::right>},
    {"split", split<Sides::left>},
    {"splitlines",
     [](const Call& call) {
       return split_lines(call.heap, call.self.text, call.arguments.bind("keepends")[0].truthy());
     }},
    {"startswith", has_affix<Sides::left>},
    {"strip", strip_method<Sides::both>},
    {"title",
     [](const Call& call) {
       return change_words(call.heap, call.self.text, Case::capitalized, [](char32_t code) { return !is_cased(code); });
     }},
    {"upper", case_method<Case::upper>},
    {"zfill", zfill},
};

Value copy(const Call& call) { return call.self; }

Value get(const Call& call) {
  const auto [key, fallback] = call.arguments.bind("key", "default");
  const Value* found = lookup(call.heap, *call.self.dict, key);
  return found != nullptr ? *found : fallback.or_else(none());
}

template <Kind kind>
Value view(const Call& call) {
  std::vector<Value> items;
  items.reserve(call.self.dict->entries.size());
  for (const Entry& entry : call.self.dict->entries) items.push_back(kind == Kind::dict_keys ? entry.key : entry.value);
  return call.heap.sequence(items, kind);
}

constexpr Builtin kDictMethods[] = {
    {"get", get},
    {"items", [](const Call& call) { return pairs(call.heap, *call.self.dict, Kind::dict_items); }},
    {"keys", view<Kind::dict_keys>},
    {"values", view<Kind::dict_values>},
    {"copy", copy},
    {"clear"},
    {"pop"},
    {"popitem"},
    {"setdefault"},
    {"update"},
};

auto equals_argument(const Call& call) {
  return [&heap = call.heap, wanted = call.arguments.bind("value")[0]](const Value& item) {
    return equal(heap, item, wanted);
  };
}

Value index_of(const Call& call) {
  const Items items = call.self.items;
  const auto found = std::find_if(items.begin(), items.end(), equals_argument(call));
  if (found == items.end()) fail("the value is not in the list");
  return integer(found - items.begin());
}

Value count_items(const Call& call) {
  return integer(std::count_if(call.self.items.begin(), call.self.items.end(), equals_argument(call)));
}

constexpr Builtin kListMethods[] = {
    {"copy", copy},
    {"count", count_items},
    {"index", index_of},
    {"append"},
    {"clear"},
    {"extend"},
    {"insert"},
    {"pop"},
    {"remove"},
    {"reverse"},
    {"sort"},
};

Value cycle(const Call& call) {
  const std::vector<Value>& choices = call.arguments.positional;
  if (choices.empty()) fail("loop.cycle needs arguments");
  return choices[call.self.loop->index % choices.size()];
}

Value changed(const Call& call) {
  const Value now = call.heap.sequence(call.arguments.positional);
  return boolean(!equal(call.heap, std::exchange(call.self.loop->last_changed, now), now));
}

constexpr Builtin kLoopMethods[] = {{"changed", changed}, {"cycle", cycle}};

}  // namespace

const Builtin* find_method(Kind kind, std::string_view name) {
  switch (kind) {
    case Kind::string: return find_builtin(kStringMethods, name);
    case Kind::dict: return find_builtin(kDictMethods, name);
    case Kind::list:
    case Kind::tuple: return find_builtin(kListMethods, name);
    case Kind::loop: return find_builtin(kLoopMethods, name);
    default: return nullptr;
  }
}

}  // namespace sluice::jinja
