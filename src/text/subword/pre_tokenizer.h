#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/subword/model.h"
#include "text/subword/vocabulary.h"

namespace sluice::subword {

// One step of cutting text into words. No piece is empty, and `starts_text` holds for the first of a whole text.
using PreTokenizer = std::function<void(std::string_view piece, bool starts_text, const OnPiece& on_piece)>;

// The last step gives words as `alphabet`'s Vocabulary knows them. SentencePiece needs its spaces marked, by Metaspace
// unless the normalizer has done so.
std::vector<PreTokenizer> read_pre_tokenizers(const Json& component, Alphabet alphabet, bool spaces_marked);

}  // namespace sluice::subword
