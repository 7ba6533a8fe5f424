#pragma once

#include <string>
#include <string_view>

// Unicode as `tokenizers` knows it: version 9 in its normalizer and 16 in its patterns, whatever our libraries know.
namespace sluice::bpe {

std::string to_nfc(std::string_view text);

// `text`, or a copy in `storage` in which each character too new for PCRE2 10.42 has given way to an old one of the
// same general category and length. A pattern matches the copy at the offsets where it should match the text.
std::string_view with_stand_ins(std::string_view text, std::string& storage);

// \w of Unicode Technical Standard 18.
bool is_word_character(char32_t code);

}  // namespace sluice::bpe
