#include "image/address.h"

#include <algorithm>
#include <array>

namespace sluice::image {
namespace {

struct Block {
  std::array<uint8_t, 16> first;
  int bits;

  bool holds(std::span<const uint8_t> address) const {
    for (int bit = 0; bit < bits; ++bit) {
      if (((first[bit / 8] ^ address[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
    }
    return true;
  }
};

// The special-purpose blocks of RFC 6890, multicast, and the address at which Azure serves its machines.
constexpr auto kClosed4 = std::to_array<Block>({
    {{0}, 8},
    {{10}, 8},
    {{100, 64}, 10},
    {{127}, 8},
    {{168, 63, 129, 16}, 32},
    {{169, 254}, 16},
    {{172, 16}, 12},
    {{192, 0, 0}, 24},
    {{192, 0, 2}, 24},
    {{192, 88, 99}, 24},
    {{192, 168}, 16},
    {{198, 18}, 15},
    {{198, 51, 100}, 24},
    {{203, 0, 113}, 24},
    {{224}, 3},
});

// IPv4-mapped addresses, and NAT64's (RFC 6052), which end in the IPv4 address that is reached.
constexpr auto kCarrying4 =
    std::to_array<Block>({{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96}, {{0, 0x64, 0xff, 0x9b}, 96}});

constexpr Block kGlobalUnicast{{0x20}, 3};

// Within that: protocol assignments such as Teredo, 6to4, and documentation.
constexpr auto kClosed6 =
    std::to_array<Block>({{{0x20, 0x01}, 23}, {{0x20, 0x02}, 16}, {{0x20, 0x01, 0x0d, 0xb8}, 32}, {{0x3f, 0xff}, 20}});

}  // namespace

bool is_public(std::span<const uint8_t> address) {
  const auto holds = [&](const Block& block) { return block.holds(address); };
  if (address.size() == 16 && std::ranges::any_of(kCarrying4, holds)) address = address.last(4);
  if (address.size() == 4) return std::ranges::none_of(kClosed4, holds);
  return address.size() == 16 && holds(kGlobalUnicast) && std::ranges::none_of(kClosed6, holds);
}

}  // namespace sluice::image
