#include "base/suggestion.h"

#include <algorithm>
#include <iterator>

#include "base/ascii.h"

namespace sluice {
namespace {

// Sorted, and without the "--" that all flags have in common.
std::vector<std::string> pairs_of_letters(std::string_view name) {
  std::vector<std::string> pairs;
  for (size_t i = name.starts_with("--") ? 1 : 0; i + 1 < name.size(); ++i)
    pairs.push_back(lower_case(name.substr(i, 2)));
  std::ranges::sort(pairs);
  return pairs;
}

// Dice's coefficient.
double likeness(const std::vector<std::string>& one, const std::vector<std::string>& other) {
  std::vector<std::string> shared;
  std::ranges::set_intersection(one, other, std::back_inserter(shared));
  return shared.empty() ? 0 : 2.0 * shared.size() / static_cast<double>(one.size() + other.size());
}

}  // namespace

std::string suggestion(std::string_view wrong, const std::vector<std::string>& names) {
  const std::vector<std::string> pairs = pairs_of_letters(wrong);
  std::string hint;
  double best = 0.55;
  for (const std::string& name : names) {
    const double score = name == wrong ? 0 : likeness(pairs, pairs_of_letters(name));
    if (score <= best) continue;
    best = score;
    hint = " (did you mean " + name + "?)";
  }
  return hint;
}

}  // namespace sluice
