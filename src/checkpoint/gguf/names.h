#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// Where llama.cpp's converter puts each weight of a Hugging Face release, and what it does to it.
namespace sluice::gguf {

enum class Change : uint8_t {
  none,
  norm,           // added 1, if the architecture's norms are centred on zero
  rotary_pairs,   // put the two dimensions of a pair side by side, if the architecture says so
  value_rows,     // moved the value heads, which are the last rows, into tiled order, if the architecture says so
  value_scalars,  // the same with one row for each head
  value_columns,  // the same along the input
  decay,          // value_scalars, after taking -exp
  gate_halves,    // kept b and a in one matrix, in turns for each key head
  latent_halves,  // took the keys' rows, transposed for each head, apart from the values' rows in `other`
  bias_halves,    // took the even entries apart from the odd ones in `other`
  folded,         // made it the scale of another tensor, so that what is left of it is 1
  yes_and_no,     // kept two rows, whose difference it is
};

// A module, whose tensors go on with ".weight" and ".bias", or a whole tensor's name. A # stands for the number of an
// expert or a head, which are stacked.
struct Name {
  std::string_view hugging_face, own;
  Change change = Change::none;
  std::string_view other = {};  // unless the change says otherwise, a tensor that may hold it instead
  int from_end = 0;             // where: at its start, or this many times its own rows before its end
};

// Of several entries for one name, the first whose tensor the file has applies.
struct Names {
  std::string_view layers;  // what precedes a layer's number
  std::span<const Name> outside, inside;
};

// An architecture's own are tried before the usual ones.
extern const Names kUsualNames, kSandwichNames, kFusedNames, kQwen3NextNames, kGemma4Names, kGpt2Names, kBertNames,
    kNemotronNames;

}  // namespace sluice::gguf
