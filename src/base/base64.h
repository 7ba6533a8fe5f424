#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice {

// RFC 4648, section 4.
std::string to_base64(std::string_view bytes);

// Passes over white space, and needs no padding. Empty if `text` has any other character from outside the alphabet.
std::optional<std::string> from_base64(std::string_view text);

}  // namespace sluice
