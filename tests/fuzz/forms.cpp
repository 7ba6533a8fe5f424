// The input is a Content-Type header's value on one line, and a form.
#include "server/form.h"
#include "target.h"

void sluice::fuzz::run(std::string_view input) {
  using namespace server;
  const std::string_view type = input.substr(0, input.find('\n'));
  const std::string_view body = input.substr(input.find('\n') + 1);
  const std::vector<FormPart> parts = type.empty() ? parse_urlencoded(body) : parse_multipart(body, type);
  size_t bytes = 0;
  for (const FormPart& part : parts) bytes += part.name.size() + part.value.size();
  check(parts.size() <= kMaxFormParts && bytes <= body.size(), "the parts are few, and no larger than the form");
}
