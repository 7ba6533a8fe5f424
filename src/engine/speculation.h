#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice {

// Where drafts come from, and how many a step has.
struct SpeculationOptions {
  enum class Method {
    automatic,  // the checkpoint's MTP head if it has one, and n-grams
    none,
    mtp,
    ngram,
    dflash,
  };

  Method method = Method::automatic;
  std::optional<int> drafts;  // for each sequence and step; if unset, as many as pay
  int shortest_match = 3;     // of the tokens that an n-gram draft continues
  int longest_match = 8;
  std::string model;  // of a DFlash drafter: a folder or a name on the hub
  std::string revision;

  bool uses_mtp() const { return method == Method::automatic || method == Method::mtp; }
  bool uses_ngrams() const { return method == Method::automatic || method == Method::ngram; }
};

// Reads the value of --speculative-config: `none`, `auto`, or vLLM's JSON. Throws Error naming the key at fault.
SpeculationOptions parse_speculation(std::string_view text);

}  // namespace sluice
