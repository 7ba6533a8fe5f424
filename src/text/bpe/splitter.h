#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace sluice::bpe {

// One step of pre-tokenization: cuts text at the matches of a pattern.
class Splitter {
 public:
  struct Options {
    bool literal = false;  // otherwise the pattern is in Oniguruma's syntax
    bool keep_matches = true;
    bool keep_gaps = true;
  };

  // Throws Error on syntax that PCRE2 would read differently.
  Splitter(std::string_view pattern, const Options& options);

  // `text` is UTF-8. No piece is empty.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_piece) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  Options options_;
};

}  // namespace sluice::bpe
