#include "checkpoint/gguf/releases.h"

#include <algorithm>
#include <filesystem>

#include "base/ascii.h"
#include "base/error.h"

namespace sluice::gguf {
namespace {

constexpr std::string_view kExtension = ".gguf";
constexpr std::string_view kSplitEnding = "-00000-of-00000.gguf";

bool is_split(const std::string& name) {
  const auto fits = [](char c, char model) { return model == '0' ? c >= '0' && c <= '9' : c == model; };
  return name.size() >= kSplitEnding.size() &&
         std::ranges::equal(lower_case(name.substr(name.size() - kSplitEnding.size())), kSplitEnding, fits);
}

std::string stem_of(const std::string& name) {
  return name.substr(0, name.size() - (is_split(name) ? kSplitEnding : kExtension).size());
}

bool ends_with_word(const std::string& text, const std::string& word) {
  return text == word || (text.ends_with(word) &&
                          std::string_view("-._/").find(text[text.size() - word.size() - 1]) != std::string_view::npos);
}

}  // namespace

std::vector<std::string> part_names(const std::string& name) {
  if (!is_split(name)) return {name};
  const std::string stem = stem_of(name);
  const std::string ending = name.substr(stem.size() + 6);  // from "-of-"
  std::vector<std::string> names(std::max(std::stoi(ending.substr(4)), 1));
  for (size_t i = 0; i < names.size(); ++i) names[i] = sluice::format("{}-{:05}{}", stem, i + 1, ending);
  return names;
}

bool is_model_name(const std::string& name) {
  const std::string file = lower_case(std::filesystem::path(name).filename().string());
  return file.ends_with(kExtension) && file.find("mmproj") == std::string::npos && !file.starts_with("imatrix") &&
         !file.starts_with("mtp-") && !file.starts_with('.');
}

std::vector<std::string> projector_names(const std::set<std::string>& names) {
  std::vector<std::string> narrow, others;
  for (const std::string& name : names) {
    const std::string file = lower_case(std::filesystem::path(name).filename().string());
    if (!file.ends_with(kExtension) || file.find("mmproj") == std::string::npos || file.starts_with('.')) continue;
    (file.find("f16") != std::string::npos ? narrow : others).push_back(name);
  }
  narrow.insert(narrow.end(), others.begin(), others.end());
  return narrow;
}

std::string choose_release(const std::set<std::string>& names, const std::string& tag) {
  const std::string wanted = lower_case(tag);
  std::set<std::string> stems, matches;
  for (const std::string& name : names) {
    if (!is_model_name(name)) continue;
    stems.insert(stem_of(name));
    if (tag.empty() || ends_with_word(lower_case(stem_of(name)), wanted) || ends_with_word(lower_case(name), wanted)) {
      matches.insert(part_names(name).front());
    }
  }
  if (stems.empty()) fail("it has no GGUF model");
  // Q4_K_M prefers x-Q4_K_M to x-UD-Q4_K_M.
  std::vector<std::string> shortest(matches.begin(), matches.end());
  const auto length = [](const std::string& name) { return stem_of(name).size(); };
  std::ranges::sort(shortest, {}, length);
  if (shortest.size() == 1 || (!tag.empty() && shortest.size() > 1 && length(shortest[0]) < length(shortest[1]))) {
    return shortest.front();
  }
  fail("{}; add a colon and the end of one of these names, such as :Q4_K_M: {}",
       matches.empty() ? "it has no GGUF model for " + tag : "it has several GGUF models",
       join({stems.begin(), stems.end()}, ", "));
}

}  // namespace sluice::gguf
