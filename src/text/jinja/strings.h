#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/heap.h"

// Python's string algorithms, on UTF-8.
namespace sluice::jinja {

// The last two differ in a first letter such as ß, which becomes Ss in one and SS in the other.
enum class Case { lower, upper, capitalized, upper_first };
enum class Sides { left, right, both };
enum class Align { left, right, center };

bool is_space(char32_t code);
bool is_cased(char32_t code);

// Removes white space, or the `characters` given.
std::string_view strip(Heap& heap, std::string_view string, Sides sides, const Value& characters = {});

// The byte offset of a character, which counts from the end if negative. Clamped to the string.
size_t offset_of(Heap& heap, std::string_view string, int64_t index);

// Both take linear time.
size_t search(Heap& heap, std::string_view string, std::string_view part);
size_t search_backwards(Heap& heap, std::string_view string, std::string_view part);

// A negative `limit` is none.
Value replace(Heap& heap, std::string_view string, std::string_view old, std::string_view with, int64_t limit);

Value join(Heap& heap, Items parts, std::string_view separator);
Value split_lines(Heap& heap, std::string_view string, bool keep_ends);
Value change_case(Heap& heap, std::string_view string, Case to);
Value pad(Heap& heap, std::string_view string, int64_t width, Align align, std::string_view fill);

// Changes each run of characters between those that `separates`.
Value change_words(Heap& heap, std::string_view string, Case to, bool (*separates)(char32_t));

// Markup stays as it is.
Value escape_html(Heap& heap, const Value& value);

// Python's int(string, base) and float(string).
std::optional<Integer> parse_integer(std::string_view digits, int base);
std::optional<double> parse_real(std::string_view digits);

}  // namespace sluice::jinja
