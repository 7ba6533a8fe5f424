#pragma once

#include <memory>
#include <string_view>

#include "base/json_fwd.h"
#include "text/subword/model.h"
#include "text/subword/vocabulary.h"

namespace sluice::subword {

// Reads the "model" of a tokenizer.json, whose two long members are given as text, and fills `vocabulary`.
//
// For the tokenizers that checkpoint/tokenizers translates, a BPE may also list scored tokens as a Unigram does, in
// place of merges. In such a list null is an id without a token, and with "base64" the spellings are encoded bytes.
std::unique_ptr<const Model> read_model(const Json& options, std::string_view vocab, std::string_view merges,
                                        Vocabulary& vocabulary);

}  // namespace sluice::subword
