#include "image/address.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>
#include <string>

namespace sluice::image {
namespace {

// Only parses the text: no address here is ever contacted.
bool is_public_text(const std::string& text) {
  const bool six = text.find(':') != std::string::npos;
  std::array<uint8_t, 16> bytes{};
  EXPECT_EQ(inet_pton(six ? AF_INET6 : AF_INET, text.c_str(), bytes.data()), 1) << text;
  return is_public(std::span(bytes).first(six ? 16 : 4));
}

TEST(Address, SpecialBlocksAreClosedInEverySpelling) {
  for (const std::string text :
       {"0.0.0.0", "10.0.0.0", "10.255.255.255", "100.64.0.0", "100.127.255.255", "127.0.0.1", "127.255.255.255",
        "169.254.0.0", "169.254.255.255", "172.16.0.0", "172.31.255.255", "192.0.0.8", "192.168.1.1", "198.19.255.255",
        "203.0.113.9", "224.0.0.1", "240.0.0.1", "255.255.255.255"}) {
    for (const char* carrier : {"", "::ffff:", "64:ff9b::", "::"})
      EXPECT_FALSE(is_public_text(carrier + text)) << carrier << text;
  }
  for (const char* text : {"::", "::1", "fc00::1", "fdff::1", "fe80::1", "fec0::1", "ff02::1", "2001::1",
                           "2002:7f00:1::", "2001:db8::1", "64:ff9b:1::1", "100::1"}) {
    EXPECT_FALSE(is_public_text(text)) << text;
  }
}

TEST(Address, TheirNeighboursAreOpen) {
  for (const std::string text :
       {"9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "126.255.255.255", "128.0.0.0", "172.15.255.255",
        "172.32.0.0", "192.167.255.255", "192.169.0.0", "223.255.255.255"}) {
    for (const char* carrier : {"", "::ffff:", "64:ff9b::"})
      EXPECT_TRUE(is_public_text(carrier + text)) << carrier << text;
  }
  for (const char* text : {"2001:200::", "2003::", "2a00::1"}) EXPECT_TRUE(is_public_text(text)) << text;
}

}  // namespace
}  // namespace sluice::image
