#pragma once

#include <string>
#include <string_view>

// Unicode as `tokenizers` knows it, whatever our libraries know: version 8 in BERT's classes, 9 in normal forms, 16 in
// patterns and 17 in cases.
namespace sluice::subword {

enum class NormalForm { nfc, nfd, nfkc, nfkd };

std::string normalized(std::string_view text, NormalForm form);

// Character by character, so without the rule for a final sigma.
std::string lowercased(std::string_view text);

bool is_bert_control(char32_t code);
bool is_bert_accent(char32_t code);
bool is_bert_punctuation(char32_t code);
bool is_bert_ideograph(char32_t code);

// The size of the extended grapheme cluster at the start of `text`, which is not empty.
size_t grapheme_size(std::string_view text);

// `text`, or a copy in `storage` in which each character too new for PCRE2 10.42 has given way to an old one of the
// same general category and length. A pattern matches the copy at the offsets where it should match the text.
std::string_view with_stand_ins(std::string_view text, std::string& storage);

// \w of Unicode Technical Standard 18.
bool is_word_character(char32_t code);

}  // namespace sluice::subword
