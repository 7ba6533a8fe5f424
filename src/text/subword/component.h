#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"

// What the readers of a tokenizer.json's components share.
namespace sluice::subword {

[[noreturn]] inline void unsupported(std::string_view role, std::string_view name) {
  fail("the {} \"{}\" is not supported", role, name);
}

inline std::string type_of(const Json& step) { return step.at("type"); }

// The steps of a component that may be null or a Sequence, which lists them under `key`.
inline std::vector<Json> steps_of(const Json& component, const char* key) {
  if (component.is_null()) return {};
  if (type_of(component) != "Sequence") return {component};
  std::vector<Json> steps;
  for (const Json& child : component.at(key)) {
    for (Json& step : steps_of(child, key)) steps.push_back(std::move(step));
  }
  return steps;
}

inline bool replaces(const Json& step, std::string_view from, std::string_view to) {
  return type_of(step) == "Replace" && step.at("pattern").value("String", "") == from &&
         step.value("content", "") == to;
}

}  // namespace sluice::subword
