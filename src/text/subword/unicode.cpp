#include "text/subword/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/utf8.h"

namespace sluice::subword {
namespace {

// An old character of a general category, in three bytes and in four.
struct StandIn {
  std::string_view three, four;
};

constexpr StandIn kLu{"\u1E00", "\U00010400"}, kLl{"\u1E01", "\U00010428"}, kLm{"\u1D2C", "\U00016B40"},
    kLo{"\u0905", "\U00010000"}, kHan{"\u4E00", "\U00020000"}, kMn{"\u20D0", "\U000101FD"}, kMc{"\u0903", "\U00011000"},
    kNd{"\u0966", "\U000104A0"}, kP{"\u2020", "\U00010100"}, kS{"\u2200", "\U0001F300"};
constexpr StandIn kNo{"\u2070", "\U00010107"};

struct Range {
  char32_t first, last;
  StandIn stand_in;
};

// The characters that Unicode 15.0 to 16.0 added.
constexpr Range kAddedSince14[] = {
    {0x897, 0x897, kMn},     {0xCF3, 0xCF3, kMc},     {0xECE, 0xECE, kMn},      {0x1B4E, 0x1B4F, kP},
    {0x1B7F, 0x1B7F, kP},    {0x1C89, 0x1C89, kLu},   {0x1C8A, 0x1C8A, kLl},    {0x2427, 0x2429, kS},
    {0x2FFC, 0x2FFF, kS},    {0x31E4, 0x31E5, kS},    {0x31EF, 0x31EF, kS},     {0xA7CB, 0xA7CC, kLu},
    {0xA7CD, 0xA7CD, kLl},   {0xA7DA, 0xA7DA, kLu},   {0xA7DB, 0xA7DB, kLl},    {0xA7DC, 0xA7DC, kLu},
    {0x105C0, 0x105F3, kLo}, {0x10D40, 0x10D49, kNd}, {0x10D4A, 0x10D4D, kLo},  {0x10D4E, 0x10D4E, kLm},
    {0x10D4F, 0x10D4F, kLo}, {0x10D50, 0x10D65, kLu}, {0x10D69, 0x10D6D, kMn},  {0x10D6E, 0x10D6E, kP},
    {0x10D6F, 0x10D6F, kLm}, {0x10D70, 0x10D85, kLl}, {0x10D8E, 0x10D8F, kS},   {0x10EC2, 0x10EC4, kLo},
    {0x10EFC, 0x10EFF, kMn}, {0x1123F, 0x11240, kLo}, {0x11241, 0x11241, kMn},  {0x11380, 0x11389, kLo},
    {0x1138B, 0x1138B, kLo}, {0x1138E, 0x1138E, kLo}, {0x11390, 0x113B5, kLo},  {0x113B7, 0x113B7, kLo},
    {0x113B8, 0x113BA, kMc}, {0x113BB, 0x113C0, kMn}, {0x113C2, 0x113C2, kMc},  {0x113C5, 0x113C5, kMc},
    {0x113C7, 0x113CA, kMc}, {0x113CC, 0x113CD, kMc}, {0x113CE, 0x113CE, kMn},  {0x113CF, 0x113CF, kMc},
    {0x113D0, 0x113D0, kMn}, {0x113D1, 0x113D1, kLo}, {0x113D2, 0x113D2, kMn},  {0x113D3, 0x113D3, kLo},
    {0x113D4, 0x113D5, kP},  {0x113D7, 0x113D8, kP},  {0x113E1, 0x113E2, kMn},  {0x116D0, 0x116E3, kNd},
    {0x11B00, 0x11B09, kP},  {0x11BC0, 0x11BE0, kLo}, {0x11BE1, 0x11BE1, kP},   {0x11BF0, 0x11BF9, kNd},
    {0x11F00, 0x11F01, kMn}, {0x11F02, 0x11F02, kLo}, {0x11F03, 0x11F03, kMc},  {0x11F04, 0x11F10, kLo},
    {0x11F12, 0x11F33, kLo}, {0x11F34, 0x11F35, kMc}, {0x11F36, 0x11F3A, kMn},  {0x11F3E, 0x11F3F, kMc},
    {0x11F40, 0x11F40, kMn}, {0x11F41, 0x11F41, kMc}, {0x11F42, 0x11F42, kMn},  {0x11F43, 0x11F4F, kP},
    {0x11F50, 0x11F59, kNd}, {0x11F5A, 0x11F5A, kMn}, {0x1342F, 0x1342F, kLo},  {0x13440, 0x13440, kMn},
    {0x13441, 0x13446, kLo}, {0x13447, 0x13455, kMn}, {0x13460, 0x143FA, kLo},  {0x16100, 0x1611D, kLo},
    {0x1611E, 0x16129, kMn}, {0x1612A, 0x1612C, kMc}, {0x1612D, 0x1612F, kMn},  {0x16130, 0x16139, kNd},
    {0x16D40, 0x16D42, kLm}, {0x16D43, 0x16D6A, kLo}, {0x16D6B, 0x16D6C, kLm},  {0x16D6D, 0x16D6F, kP},
    {0x16D70, 0x16D79, kNd}, {0x18CFF, 0x18CFF, kLo}, {0x1B132, 0x1B132, kLo},  {0x1B155, 0x1B155, kLo},
    {0x1CC00, 0x1CCEF, kS},  {0x1CCF0, 0x1CCF9, kNd}, {0x1CD00, 0x1CEB3, kS},   {0x1D2C0, 0x1D2D3, kNo},
    {0x1DF25, 0x1DF2A, kLl}, {0x1E030, 0x1E06D, kLm}, {0x1E08F, 0x1E08F, kMn},  {0x1E4D0, 0x1E4EA, kLo},
    {0x1E4EB, 0x1E4EB, kLm}, {0x1E4EC, 0x1E4EF, kMn}, {0x1E4F0, 0x1E4F9, kNd},  {0x1E5D0, 0x1E5ED, kLo},
    {0x1E5EE, 0x1E5EF, kMn}, {0x1E5F0, 0x1E5F0, kLo}, {0x1E5F1, 0x1E5FA, kNd},  {0x1E5FF, 0x1E5FF, kP},
    {0x1F6DC, 0x1F6DC, kS},  {0x1F774, 0x1F776, kS},  {0x1F77B, 0x1F77F, kS},   {0x1F7D9, 0x1F7D9, kS},
    {0x1F8B2, 0x1F8BB, kS},  {0x1F8C0, 0x1F8C1, kS},  {0x1FA75, 0x1FA77, kS},   {0x1FA87, 0x1FA89, kS},
    {0x1FA8F, 0x1FA8F, kS},  {0x1FAAD, 0x1FAAF, kS},  {0x1FABB, 0x1FABF, kS},   {0x1FAC6, 0x1FAC6, kS},
    {0x1FACE, 0x1FACF, kS},  {0x1FADA, 0x1FADC, kS},  {0x1FADF, 0x1FADF, kS},   {0x1FAE8, 0x1FAE9, kS},
    {0x1FAF7, 0x1FAF8, kS},  {0x1FBCB, 0x1FBEF, kS},  {0x2B739, 0x2B739, kHan}, {0x2EBF0, 0x2EE5D, kHan},
    {0x31350, 0x323AF, kHan}};

// Characters added after Unicode 9 that combine, compose or decompose, and U+11A7, which utf8proc 2.8 takes for a final
// jamo.
constexpr Range kInert[] = {{0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
                            {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
                            {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},
                            {0xA7F1, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x105C0, 0x105FF},
                            {0x10780, 0x107BF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
                            {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AAF}, {0x11D00, 0x11FFF},
                            {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1CCD6, 0x1CCF9},
                            {0x1E030, 0x1E7FF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9}};

// Where marks, punctuation and format characters were added after Unicode 8.
constexpr Range kUnknownToBert[] = {
    {0x61D, 0x61D},     {0x7FD, 0x7FD},     {0x890, 0x89F},     {0x8CA, 0x8E2},     {0x9FD, 0x9FE},
    {0xA76, 0xA76},     {0xAFA, 0xAFF},     {0xB55, 0xB55},     {0xC04, 0xC04},     {0xC3C, 0xC3C},
    {0xC77, 0xC77},     {0xC84, 0xC84},     {0xD00, 0xD00},     {0xD3B, 0xD3C},     {0xD81, 0xD81},
    {0xEBA, 0xEBA},     {0xECE, 0xECE},     {0x180F, 0x180F},   {0x1885, 0x1886},   {0x1ABF, 0x1AFF},
    {0x1B4E, 0x1B4F},   {0x1B7D, 0x1B7F},   {0x1DF6, 0x1DFB},   {0x2E43, 0x2E7F},   {0xA82C, 0xA82C},
    {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},   {0x10D00, 0x10FFF}, {0x11070, 0x11074},
    {0x110C2, 0x110CD}, {0x111CF, 0x111CF}, {0x1123E, 0x11241}, {0x1133B, 0x1133B}, {0x11380, 0x1147F},
    {0x11660, 0x1166C}, {0x116B9, 0x116B9}, {0x11800, 0x11FFF}, {0x12FF1, 0x12FF2}, {0x13430, 0x1345F},
    {0x16100, 0x1613F}, {0x16D40, 0x16E9F}, {0x16F4F, 0x16F4F}, {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46},
    {0x1E000, 0x1E7FF}, {0x1E900, 0x1E95F}};

constexpr Range kBertIdeographs[] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
                                     {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};

struct Capitals {
  char32_t first, last, first_small;
};

// The capitals that Unicode 16 and 17 added.
constexpr Capitals kNewCapitals[] = {{0x1C89, 0x1C89, 0x1C8A},   {0xA7CB, 0xA7CB, 0x264},  {0xA7CC, 0xA7CC, 0xA7CD},
                                     {0xA7CE, 0xA7CE, 0xA7CF},   {0xA7D2, 0xA7D2, 0xA7D3}, {0xA7D4, 0xA7D4, 0xA7D5},
                                     {0xA7DA, 0xA7DA, 0xA7DB},   {0xA7DC, 0xA7DC, 0x19B},  {0x10D50, 0x10D65, 0x10D70},
                                     {0x16EA0, 0x16EB8, 0x16EBB}};

template <typename Entry, size_t kCount>
const Entry* find(const Entry (&ranges)[kCount], char32_t code) {
  const Entry* range = std::partition_point(ranges, ranges + kCount, [&](const Entry& r) { return r.last < code; });
  return range != ranges + kCount && range->first <= code ? range : nullptr;
}

// Whether BERT sees a general category from `first` to `last`.
bool is_for_bert(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= first && category <= last && find(kUnknownToBert, code) == nullptr;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Moves decomposed characters to the end of `text`, in order. utf8proc's own reordering of marks is quadratic.
void flush(std::vector<int32_t>& codes, bool composes, std::string& text) {
  const auto is_starter = [](int32_t code) { return combining_class(code) == 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto marks = std::find_if_not(end, codes.end(), is_starter);
    end = std::find_if(marks, codes.end(), is_starter);
    if (end - marks > 1) {
      std::stable_sort(marks, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    }
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (composes) codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const int32_t code : codes) utf8::append(text, code);
  codes.clear();
}

}  // namespace

std::string normalized(std::string_view text, NormalForm form) {
  const bool composes = form == NormalForm::nfc || form == NormalForm::nfkc;
  const bool compatible = form == NormalForm::nfkc || form == NormalForm::nfkd;
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::string normal;
  normal.reserve(text.size());
  std::vector<int32_t> codes;
  while (!text.empty()) {
    // Nothing combines backwards across an ASCII character, so only the last of a run can change.
    if (const size_t ascii = std::find_if_not(text.begin(), text.end(), utf8::is_ascii) - text.begin(); ascii > 1) {
      flush(codes, composes, normal);
      normal += text.substr(0, ascii - 1);
      text.remove_prefix(ascii - 1);
    }
    const char32_t code = utf8::take(text);
    if (find(kInert, code) != nullptr) {
      flush(codes, composes, normal);
      utf8::append(normal, code);
      continue;
    }
    std::array<int32_t, 18> parts{};  // U+FDFA has that many
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  flush(codes, composes, normal);
  return normal;
}

std::string lowercased(std::string_view text) {
  std::string lower;
  lower.reserve(text.size());
  while (!text.empty()) {
    const char32_t code = utf8::take(text);
    if (code < 0x80) {
      lower += static_cast<char>(code >= 'A' && code <= 'Z' ? code - 'A' + 'a' : code);
    } else if (code == 0x130) {
      lower += "i\u0307";
    } else {
      const Capitals* recent = find(kNewCapitals, code);
      utf8::append(lower,
                   recent ? recent->first_small + code - recent->first : utf8proc_tolower(static_cast<int32_t>(code)));
    }
  }
  return lower;
}

bool is_bert_control(char32_t code) {
  if (code < 0x80) return (code < ' ' && code != '\t' && code != '\n' && code != '\r') || code == 0x7F;
  return code == 0xFFFD || is_for_bert(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

// Here and below, the single characters have changed their category since.
bool is_bert_accent(char32_t code) {
  return code >= 0x300 && (code == 0x1734 || code == 0x1171E ||
                           (code != 0x111C9 && is_for_bert(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN)));
}

bool is_bert_punctuation(char32_t code) {
  if (code < 0x80) return code > ' ' && code < 0x7F && (code | 0x20) - 'a' >= 26 && code - '0' >= 10;
  return code == 0x166D || code == 0x111C9 || is_for_bert(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool is_bert_ideograph(char32_t code) { return code >= 0x3400 && find(kBertIdeographs, code) != nullptr; }

size_t grapheme_size(std::string_view text) {
  std::string_view rest = text;
  int32_t state = 0;
  for (auto last = static_cast<int32_t>(utf8::take(rest)); !rest.empty();
       last = static_cast<int32_t>(utf8::take(rest))) {
    if (utf8proc_grapheme_break_stateful(last, static_cast<int32_t>(utf8::first(rest).code), &state)) break;
  }
  return text.size() - rest.size();
}

std::string_view with_stand_ins(std::string_view text, std::string& storage) {
  storage.clear();
  for (size_t at = 0; at < text.size(); ++at) {
    if (static_cast<unsigned char>(text[at]) < 0xE0) continue;
    const utf8::Character character = utf8::first(text.substr(at));
    if (character.code >= 0x3200 && character.code < 0xA700) continue;  // the ideographs, where none was added
    const Range* range = find(kAddedSince14, character.code);
    if (range == nullptr) continue;
    if (storage.empty()) storage = text;
    storage.replace(at, character.size, character.size == 3 ? range->stand_in.three : range->stand_in.four);
  }
  return storage.empty() ? text : storage;
}

bool is_word_character(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  const bool is_joiner = code == 0x200C || code == 0x200D;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         is_joiner;
}

}  // namespace sluice::subword
