#pragma once

#include <gtest/gtest.h>

#include <array>

#include "chat/event.h"

namespace sluice::chat {

inline std::ostream& operator<<(std::ostream& out, const Piece& piece) {
  constexpr std::array kKinds{"text", "reasoning", "call", "arguments"};
  return out << kKinds[static_cast<size_t>(piece.kind)] << ' ' << ::testing::PrintToString(piece.text);
}

}  // namespace sluice::chat
