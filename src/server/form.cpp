#include "server/form.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "base/ascii.h"
#include "base/error.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxPartHead = 8 << 10;

// Removes and returns what comes before the first `separator`, which goes too. memmem takes linear time on any input.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view separator) {
  const auto* found = static_cast<const char*>(memmem(text.data(), text.size(), separator.data(), separator.size()));
  if (found == nullptr) return std::nullopt;
  const std::string_view head(text.data(), found);
  text.remove_prefix(head.size() + separator.size());
  return head;
}

// The same, but the end of the text counts as a separator.
std::string_view take_item(std::string_view& text, std::string_view separator) {
  const std::string_view item = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(item.size() + separator.size(), text.size()));
  return item;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

// Of a header such as `form-data; name="prompt"`.
std::optional<std::string_view> parameter(std::string_view header, std::string_view name) {
  take_item(header, ";");
  while (!header.empty()) {
    const std::string key = lower_case(trimmed(take_item(header, "=")));
    const bool quoted = header.starts_with('"');
    if (quoted) header.remove_prefix(1);
    const std::string_view value = quoted ? take_item(header, "\"") : trimmed(take_item(header, ";"));
    if (key == name) return value;
    if (quoted) take_item(header, ";");
  }
  return std::nullopt;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(text.data() + i + 1, text.data() + i + 3, byte, 16).ptr == text.data() + i + 3) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i] == '+' ? ' ' : text[i];
    }
  }
  return decoded;
}

void check_room(const std::vector<FormPart>& parts) {
  if (parts.size() == kMaxFormParts) reject("", "the form has more than {} fields", kMaxFormParts);
}

FormPart read_part(std::string_view part) {
  std::string_view head = take_until(part, "\r\n\r\n").value_or("");
  if (head.size() > kMaxPartHead) reject("", "a part of the form has more than {} bytes of headers", kMaxPartHead);
  while (!head.empty()) {
    std::string_view line = take_item(head, "\r\n");
    if (lower_case(take_item(line, ":")) != "content-disposition") continue;
    if (const auto name = parameter(line, "name"))
      return {std::string(*name), std::string(part), parameter(line, "filename").has_value()};
  }
  reject("", "a part of the form has no name");
}

}  // namespace

std::vector<FormPart> parse_urlencoded(std::string_view text) {
  std::vector<FormPart> parts;
  while (!text.empty()) {
    check_room(parts);
    std::string_view value = take_item(text, "&");
    const std::string_view name = take_item(value, "=");
    parts.push_back({percent_decoded(name), percent_decoded(value)});
  }
  return parts;
}

std::vector<FormPart> parse_multipart(std::string_view body, std::string_view content_type) {
  const std::string_view boundary = parameter(content_type, "boundary").value_or("");
  if (boundary.empty()) reject("", "the header Content-Type names no boundary for the form");
  const std::string delimiter = sluice::format("\r\n--{}", boundary);
  if (!take_until(body, std::string_view(delimiter).substr(2))) reject("", "the form lacks its boundary");
  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    check_room(parts);
    const std::optional<std::string_view> part = take_until(body, delimiter);
    if (!part) reject("", "the form ends before its last boundary");
    parts.push_back(read_part(*part));
  }
  return parts;
}

}  // namespace sluice::server
