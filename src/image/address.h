#pragma once

#include <cstdint>
#include <span>

namespace sluice::image {

// Whether an IPv4 or IPv6 address, of 4 or 16 bytes, is one that anybody on the internet could reach too.
bool is_public(std::span<const uint8_t> address);

}  // namespace sluice::image
