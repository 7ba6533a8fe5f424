#pragma once

#include <string>
#include <string_view>
#include <vector>

// The two encodings of HTML forms. Both functions throw BadRequest.
namespace sluice::server {

constexpr size_t kMaxFormParts = 64;

struct FormPart {
  std::string name;
  std::string value;
  bool is_file = false;

  bool operator==(const FormPart&) const = default;
};

// A URL's query, or a body of the type application/x-www-form-urlencoded.
std::vector<FormPart> parse_urlencoded(std::string_view text);

// A body of the type multipart/form-data (RFC 7578). `content_type` is the header, which has the boundary.
std::vector<FormPart> parse_multipart(std::string_view body, std::string_view content_type);

}  // namespace sluice::server
