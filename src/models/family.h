#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/renamed.h"
#include "nn/decoder.h"
#include "nn/linear.h"

namespace sluice::models {

// What a family reads, and the program that it records into.
struct Source {
  Program& program;
  Weights root;
  Config top;       // config.json
  Config text;      // its language model's part, with the family's defaults and spellings
  int context = 0;  // as Purpose has it
  bool images = false;
  bool classifies = false;
  int layers = 0;  // unless it is 0, a Stack ends after this many, without its norm and head

  // The first of these modules that holds `table`. Without a head, a model is often saved without its prefix.
  Weights body(const std::vector<std::string_view>& paths, std::string_view table = "embed_tokens") const;

  bool tied() const { return top.flag("tie_word_embeddings", text.flag("tie_word_embeddings", false)); }
};

// A recorded model without its end, which depends on what it is loaded for.
struct Trunk {
  nn::Normed output;
  std::optional<nn::LmHead> head;        // an encoder has none
  std::optional<nn::Linear> classifier;  // if it is not `score`; its width is left open
  int unused_positions = 0;              // of max_position_embeddings
};

struct Family {
  // As config.json names them. XForCausalLM stands for XModel and XForSequenceClassification too.
  std::vector<std::string> architectures;
  std::function<Trunk(const Source&)> record;
  std::string_view defaults = "{}";  // a JSON object with what transformers assumes of keys that are absent
  std::vector<Config::Spelling> keys;
  std::vector<Rename> renames;
  bool has_tower = false;                                                               // Qwen3-VL's
  void (*add_mtp)(Program& program, const Weights& mtp, const Config& text) = nullptr;  // if it may have such a layer
};

// To add some, write families/NAME.cpp and define `Families NAME()` there. The build lists it.
using Families = std::vector<Family>;

std::vector<Families> families();

}  // namespace sluice::models
