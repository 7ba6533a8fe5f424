#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <iomanip>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cli/values.h"

namespace sluice::cli {

// Adds flags to one group of a command's help. All values arrive as text, so CLI11 is instantiated once.
class Group {
 public:
  Group(CLI::App& app, std::string title) : app_(app), title_(std::move(title)) {}

  CLI::Option* value(const std::string& name, const std::string& kind, const std::string& help,
                     const std::function<void(const std::string&)>& store) {
    const auto store_each = [store](const CLI::results_t& values) {
      std::ranges::for_each(values, store);
      return true;
    };
    return app_.add_option(name, store_each, help)->type_name(kind)->group(title_)->take_last();
  }

  template <typename Text>
  CLI::Option* text(const std::string& name, const std::string& kind, Text& target, const std::string& help) {
    return value(name, kind, help, [&target](const std::string& text) { target = text; });
  }

  // Takes several values, or a JSON list of them as vLLM does. CLI11 splits the list and leaves the quotes.
  void texts(const std::string& name, const std::string& kind, std::vector<std::string>& target,
             const std::string& help) {
    const auto store = [&target](const std::string& text) {
      std::istringstream item(text);
      std::string& unquoted = target.emplace_back(text);
      if ((item >> std::ws).peek() == '"') item >> std::quoted(unquoted);
    };
    value(name, kind, help, store)->expected(1, -1)->allow_extra_args()->take_all();
  }

  template <typename Count>
  void count(const std::string& name, Count& target, std::string help, Range range = {}) {
    if constexpr (std::is_integral_v<Count>) {
      if (target != 0) help += sluice::format(" [{}]", target);
    }
    value(name, "N", help, [=, &target](const std::string& text) { target = parse_count(name, text, range); });
  }

  template <typename Real>
  void real(const std::string& name, Real& target, const std::string& help) {
    value(name, "X", help, [=, &target](const std::string& text) { target = parse_real(name, text); });
  }

  template <typename Choice>
  void choice(const std::string& name, Choice& target, const std::vector<std::pair<std::string, Choice>>& choices,
              const std::string& help) {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& entry : choices) names.push_back(entry.first);
    value(name, join(names, "|"), help, [=, &target](const std::string& text) {
      const auto found = std::ranges::find(names, text);
      if (found == names.end()) fail("{} {} is not supported; use one of {}", name, text, join(names, ", "));
      target = choices[found - names.begin()].second;
    });
  }

  // The help shows the form that changes the default.
  void toggle(const std::string& name, bool& target, const std::string& help) {
    for (const bool value : {true, false}) {
      const auto store = [&target, value] { target = value; };
      app_.add_flag_callback(value ? name : "--no-" + name.substr(2), store, help)
          ->group(value == target ? "" : title_);
    }
  }

 private:
  CLI::App& app_;
  std::string title_;
};

}  // namespace sluice::cli
