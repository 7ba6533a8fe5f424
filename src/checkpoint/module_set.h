#pragma once

#include <functional>
#include <string>
#include <unordered_set>
#include <vector>

namespace sluice {

// The linear modules that a list in a quantisation config selects.
class ModuleSet {
 public:
  enum class Syntax {
    // An exact name, the class "Linear", or "re:" and a regular expression anchored at the start. A parent's name
    // does not select its children.
    compressed_tensors,
    // The name of a module or of one of its parents, with * as a wildcard.
    glob,
  };

  ModuleSet() = default;
  ModuleSet(const std::vector<std::string>& entries, Syntax syntax);

  bool contains(const std::string& module) const;

 private:
  Syntax syntax_ = Syntax::glob;
  std::unordered_set<std::string> names_;
  std::vector<std::function<bool(const std::string&)>> patterns_;
};

}  // namespace sluice
