#include "server/form.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "support/failure.h"

namespace sluice::server {
namespace {

using Parts = std::vector<FormPart>;
using test::fails_with;

// RFC 2046's preamble, padding and epilogue, and RFC 7578's parts.
const std::string kForm =
    "preamble\r\n--a b \r\ncontent-disposition: form-data; name=prompt\r\n\r\nsay\r\n--a c\r\n\r\n--a b\r\n"
    "Content-Type: image/png\r\nContent-Disposition: form-data; filename=\"x; name=y\"; name=\"file\"\r\n\r\n"
    "\r\n\r\n\xff\r\n--a b\r\nContent-Disposition: form-data; name=\"empty\"\r\n\r\n\r\n--a b--\r\nepilogue";
constexpr std::string_view kType = R"(multipart/form-data; charset=utf-8; Boundary="a b")";

TEST(Multipart, KeepsEveryByteOfAValue) {
  EXPECT_EQ(parse_multipart(kForm, kType),
            (Parts{{"prompt", "say\r\n--a c\r\n"}, {"file", "\r\n\r\n\xff", true}, {"empty", ""}}));
}

TEST(Multipart, ACutOrDamagedFormIsABadRequest) {
  for (size_t size = 0; size < kForm.rfind("--") + 2; ++size)
    EXPECT_THROW(parse_multipart(kForm.substr(0, size), kType), BadRequest) << size;
  EXPECT_THAT([] { parse_multipart(kForm, "multipart/form-data"); }, fails_with("boundary"));
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string form = kForm;
    form.erase(random() % form.size(), random() % 8);
    try {
      EXPECT_LE(parse_multipart(form, kType).size(), 3);
    } catch (const BadRequest&) {
    }
  }
}

TEST(Urlencoded, DecodesAsTheUrlStandardSays) {
  EXPECT_EQ(parse_urlencoded("a+b=%C3%a9%3D=&flag&odd=%zz%4&last=%41"),
            (Parts{{"a b", "é=="}, {"flag", ""}, {"odd", "%zz%4"}, {"last", "A"}}));
  EXPECT_EQ(parse_urlencoded(std::string(kMaxFormParts, '&')).size(), kMaxFormParts);
  EXPECT_THAT([] { parse_urlencoded(std::string(kMaxFormParts + 1, '&')); }, fails_with("more than 64 fields"));
}

}  // namespace
}  // namespace sluice::server
