#include "models/family.h"

namespace sluice::models {

Weights Source::body(const std::vector<std::string_view>& paths, std::string_view table) const {
  for (const std::string_view path : paths) {
    if ((root / path / table).has_matrix()) return root / path;
  }
  return root / paths.front();
}

}  // namespace sluice::models
