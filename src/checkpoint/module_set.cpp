#include "checkpoint/module_set.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>

#include <algorithm>
#include <memory>

#include "base/error.h"

namespace sluice {
namespace {

PCRE2_SPTR units(const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

auto starts_with_match(const std::string& pattern) {
  int error = 0;
  size_t offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(units(pattern), pattern.size(), PCRE2_ANCHORED, &error, &offset, nullptr), pcre2_code_free);
  if (!code) fail("quantization_config: 're:{}' is not a regular expression; correct it at offset {}", pattern, offset);
  return [code](const std::string& module) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    return pcre2_match(code.get(), units(module), module.size(), 0, 0, match.get(), nullptr) >= 0;
  };
}

}  // namespace

ModuleSet::ModuleSet(const std::vector<std::string>& entries, Syntax syntax) : syntax_(syntax) {
  for (const std::string& entry : entries) {
    if (syntax == Syntax::glob && entry.find('*') != std::string::npos) {
      patterns_.emplace_back([entry](const std::string& name) { return fnmatch(entry.c_str(), name.c_str(), 0) == 0; });
    } else if (syntax == Syntax::compressed_tensors && entry.starts_with("re:")) {
      patterns_.emplace_back(starts_with_match(entry.substr(3)));
    } else if (syntax == Syntax::compressed_tensors && entry == "Linear") {
      patterns_.emplace_back([](const std::string&) { return true; });
    } else {
      names_.insert(entry);
    }
  }
}

bool ModuleSet::contains(const std::string& module) const {
  for (std::string name = module;; name.resize(name.rfind('.'))) {
    if (names_.contains(name)) return true;
    if (std::ranges::any_of(patterns_, [&](const auto& matches) { return matches(name); })) return true;
    if (syntax_ != Syntax::glob || name.find('.') == std::string::npos) return false;
  }
}

}  // namespace sluice
