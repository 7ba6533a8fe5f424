#include "server/json_text.h"

#include <gtest/gtest.h>

#include <climits>

#include "base/json.h"

namespace sluice::server {
namespace {

TEST(JsonText, NumbersAreWrittenAsTheLibraryWritesThem) {
  for (const std::vector<int>& numbers : {std::vector<int>{}, {0}, {INT_MIN, INT_MIN}, {7, -1, INT_MAX, 248319}}) {
    EXPECT_EQ(JsonText(numbers).text(), Json(numbers).dump());
  }
}

}  // namespace
}  // namespace sluice::server
