#include "text/subword/decoder.h"

#include <algorithm>
#include <array>

#include "text/subword/component.h"

namespace sluice::subword {

Decoder::Decoder(const Json& component) {
  const std::vector<Json> steps = steps_of(component, "decoders");
  std::vector<std::string> types(steps.size());
  std::ranges::transform(steps, types.begin(), type_of);
  const std::string names = join(types, ", ");
  if (names == "ByteLevel") return;
  if (names == "WordPiece") {
    alphabet = Alphabet::plain;
    continuation = steps[0].value("prefix", "##");
    closes_up = steps[0].value("cleanup", true);
    return;
  }
  alphabet = Alphabet::sentence_piece;
  if (names == "Metaspace" && steps[0].value("replacement", "") == kSpaceMark) {
    strips_first_space = steps[0].value("add_prefix_space", true) && steps[0].value("prepend_scheme", "") != "never";
    return;
  }
  strips_first_space = names == "Replace, ByteFallback, Fuse, Strip" && steps[3].at("content") == " " &&
                       steps[3].at("start") == 1 && steps[3].at("stop") == 0;
  if ((!strips_first_space && names != "Replace, ByteFallback, Fuse") || !replaces(steps[0], kSpaceMark, " ")) {
    unsupported("decoder", names.empty() ? "null" : names);
  }
}

void Decoder::append(std::string& text, std::string_view bytes, bool is_first) const {
  static constexpr std::array<std::string_view, 9> kClosed{".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
  if (alphabet == Alphabet::plain && !is_first) {
    if (bytes.starts_with(continuation)) {
      bytes.remove_prefix(continuation.size());
    } else if (!closes_up || std::ranges::none_of(kClosed, [&](auto start) { return bytes.starts_with(start); })) {
      text += ' ';
    }
  }
  text += bytes;
}

}  // namespace sluice::subword
