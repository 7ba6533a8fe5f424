#include "base/log.h"

#include <spdlog/sinks/ansicolor_sink.h>
#include <spdlog/spdlog.h>

#include <array>
#include <cctype>

#include "base/ascii.h"
#include "base/env.h"

namespace sluice::log {
namespace {

spdlog::logger make_logger() {
  spdlog::logger logger("sluice", std::make_shared<spdlog::sinks::ansicolor_stderr_sink_mt>());
  logger.set_pattern("%m-%d %H:%M:%S %^%-7l%$ %v");
  const auto level = spdlog::level::from_str(lower_case(env("VLLM_LOGGING_LEVEL").value_or("info")));
  logger.set_level(level == spdlog::level::off ? spdlog::level::info : level);
  return logger;
}

}  // namespace

void write(Level level, std::string_view message) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  static spdlog::logger logger = make_logger();
  std::string line;
  for (const unsigned char c : message) {
    if (std::iscntrl(c)) {
      line += sluice::format("\\x{:02x}", c);
    } else {
      line += static_cast<char>(c);
    }
  }
  logger.log(kLevels[static_cast<size_t>(level)], spdlog::string_view_t(line));
}

}  // namespace sluice::log
