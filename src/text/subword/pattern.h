#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace sluice::subword {

// A regular expression in the syntax of Oniguruma, which `tokenizers` uses. Safe to share between threads.
class Pattern {
 public:
  struct Match {
    size_t begin, end;
  };

  // The matches in one text, which is UTF-8, from left to right.
  class Search {
   public:
    Search(const Pattern& pattern, std::string_view text);

    std::optional<Match> next();

   private:
    const Pattern& pattern_;
    std::unique_ptr<pcre2_real_match_data_8, void (*)(pcre2_real_match_data_8*)> match_;
    std::string storage_;
    std::string_view text_;
    size_t from_ = 0;
    std::optional<size_t> last_end_;
  };

  // Throws Error on syntax that PCRE2 would read differently.
  explicit Pattern(std::string_view source, bool literal = false);

  // The "pattern" of a Split or a Replace.
  static Pattern of(const Json& step);

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  bool compiled_ = false;  // to machine code, which a system may forbid
};

}  // namespace sluice::subword
