#pragma once

#include <set>
#include <string>
#include <vector>

// How GGUF files are named.
namespace sluice::gguf {

// The names of all parts of a split file, given any one such as x-00002-of-00003.gguf. Any other name stands alone.
std::vector<std::string> part_names(const std::string& name);

// Whether a file is a language model or a part of one, by its name.
bool is_model_name(const std::string& name);

// The projectors among `names`, with those in 16 bits first.
std::vector<std::string> projector_names(const std::set<std::string>& names);

// The first part of the model among `names` that `tag` chooses: a quantisation such as Q4_K_M, a file's name, or
// nothing if there is only one. Otherwise fails, listing the choices.
std::string choose_release(const std::set<std::string>& names, const std::string& tag);

}  // namespace sluice::gguf
