#include <gtest/gtest.h>

#include <cstdlib>

#include "base/env.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/portable.h"
#include "support/failure.h"
#include "support/scratch_folder.h"

namespace sluice::test {
namespace {

namespace library {
struct Text : std::string_view {};
[[maybe_unused]] std::string format(const char* /*pattern*/, int /*number*/, Text /*text*/) { return "another"; }
}  // namespace library

TEST(Format, IsNotConfusedWithOneInTheNamespaceOfAnArgument) {
  EXPECT_EQ(format("{} {}", 1, library::Text{"a"}), "1 a");
}

TEST(Json, KeepsKeyOrderAndTakesTheLaterOfTwoValues) {
  EXPECT_EQ(to_text(parse_json(R"({"z": 1, "a": [true, null, {"b": -2.5}], "z": {"y": "x"}, "m": 3})", "text")),
            R"({"z":{"y":"x"},"a":[true,null,{"b":-2.5}],"m":3})");
}

TEST(Json, RefusesBadTextByName) {
  for (const char* text : {"", "{", "[1,]", "{} {}", "1e999", "\"\xFF\""}) {
    EXPECT_THAT([&] { parse_json(text, "the body"); }, fails_with("the body is not valid JSON")) << text;
  }
}

TEST(Json, LimitsNesting) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_NO_THROW(parse_json(nested(kMaxJsonDepth), "text"));
  EXPECT_THAT([&] { parse_json(nested(kMaxJsonDepth + 1), "text"); }, fails_with("nested more than"));
}

TEST(Json, ReplacesBytesThatAreNotUtf8) { EXPECT_EQ(to_text(Json("a\xE4")), "\"a\uFFFD\""); }

TEST(File, ReadsTextWithoutItsByteOrderMark) {
  const ScratchFolder folder;
  EXPECT_EQ(read_text(folder.write("marked", "\xEF\xBB\xBFone\r\n")), "one\r\n");
  EXPECT_EQ(read_text(folder.write("empty", "")), "");
  EXPECT_THAT([&] { read_text(folder.path() / "absent"); }, fails_with("absent", "No such file"));
  EXPECT_THAT([&] { read_text(folder.path()); }, fails_with("Is a directory"));
}

TEST(Format, JoinsAndCountsBytes) {
  EXPECT_EQ(join({}, ", "), "");
  EXPECT_EQ(join({"", "a", "b"}, ", "), ", a, b");
  EXPECT_EQ(human_bytes(1023), "1023 B");
  EXPECT_EQ(human_bytes(int64_t{3} << 29), "1.50 GiB");
  EXPECT_EQ(human_bytes(int64_t{1} << 50), "1024.00 TiB");
}

TEST(Env, AnEmptyVariableIsUnset) {
  setenv("SLUICE_TEST_VARIABLE", "0", 1);
  EXPECT_EQ(env("SLUICE_TEST_VARIABLE"), "0");
  setenv("SLUICE_TEST_VARIABLE", "", 1);
  EXPECT_EQ(env("SLUICE_TEST_VARIABLE"), std::nullopt);
}

TEST(Log, TextCannotStartALineOfItsOwn) {
  ::testing::internal::CaptureStderr();
  log::error("from {}", "a\nb{}");
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), ::testing::EndsWith("from a\\x0ab{}\n"));
}

// The first outputs of the reference implementation for the seed 1234567.
TEST(RandomBits, IsSplitMix64) {
  EXPECT_EQ(random_bits(1234567, 0), 6457827717110365317U);
  EXPECT_EQ(random_bits(1234567, 1), 3203168211198807973U);
  EXPECT_EQ(random_bits(1234567, 2), 9817491932198370423U);
}

}  // namespace
}  // namespace sluice::test
