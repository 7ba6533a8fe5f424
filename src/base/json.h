#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace sluice {

constexpr int kMaxJsonDepth = 128;

// Takes time linear in the text, and refuses nesting beyond kMaxJsonDepth. `what` names the text in an Error.
Json parse_json(std::string_view text, std::string_view what);

Json read_json(const std::filesystem::path& path);

// Compact unless `indent` is given. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& json, int indent = -1);

}  // namespace sluice
